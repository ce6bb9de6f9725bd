"""What `marin-assets new` copies: for each template, its `launch.py` and its README."""

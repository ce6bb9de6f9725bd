from marin_assets.cli import main

main()

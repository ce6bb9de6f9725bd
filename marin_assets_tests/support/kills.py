import contextlib
import itertools

from marin_assets import storage


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(monkeypatch, changes):
    """After so many changes to the store, this process changes nothing more, as if it had been killed."""
    count = itertools.count()

    def dying(function):
        def call(*arguments):
            if next(count) >= changes:
                raise Killed("killed")
            return function(*arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("move", "remove", "write_json"):
            patch.setattr(storage, name, dying(getattr(storage, name)))
        yield

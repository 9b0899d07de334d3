"""Finding the images or recordings in a folder."""

from pathlib import Path

from blrinfer.errors import BlrinferError


def list_files(folder: str, suffixes: tuple[str, ...], need: str) -> list[Path]:
    """Return the files with these suffixes at any depth, in order. `need` starts the error if it is no folder."""
    if not Path(folder).is_dir():
        raise BlrinferError(f"{need}, and {folder!r} is not a folder")
    paths = (path for path in Path(folder).rglob("[!.]*") if path.suffix.lower() in suffixes and path.is_file())
    if not (found := sorted(paths)):
        raise BlrinferError(f"{folder} has no files that end in {', '.join(suffixes)}")
    return found

"""Reading a folder of recordings as clips."""

from pathlib import Path
from typing import Any

from blrinfer.data.folders import list_files
from blrinfer.errors import BlrinferError, explained

_SUFFIXES = (".aiff", ".flac", ".mp3", ".ogg", ".opus", ".wav")
_CLIP_SECONDS = 30  # Whisper's limit


def list_recordings(folder: str, flag: str) -> list[Path]:
    return list_files(folder, _SUFFIXES, f"a speech model needs a folder of recordings as {flag}")


def read_clips(path: Path, rate: int) -> list[Any]:
    """Return a recording in mono at that sampling rate, cut into equal clips of at most 30 seconds."""
    try:
        import numpy
        import soundfile
        import soxr
    except ImportError:
        raise BlrinferError("reading recordings needs soundfile and soxr: pip install 'blrinfer[audio]'") from None
    with explained(f"cannot read the recording {path}"):
        channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    if not len(channels):
        raise BlrinferError(f"the recording {path} is empty")
    sound = soxr.resample(channels.mean(1), own_rate, rate)
    return numpy.array_split(sound, max(1, -(-len(sound) // (_CLIP_SECONDS * rate))))

"""Folders of images, and transforms that decode and crop them without holding the GIL."""

try:
    from xla_data.vision._crops import CenterCrop, RandomResizedCrop
except ModuleNotFoundError as error:
    if error.name not in ("PIL", "simplejpeg"):
        raise
    raise ModuleNotFoundError(
        f"xla_data.vision needs the module {error.name}. In the folder of xla_data's source, run "
        '`pip install ".[vision]"`.',
        name=error.name,
    ) from error
from xla_data.vision._folder import ImageFolder

__all__ = ["CenterCrop", "ImageFolder", "RandomResizedCrop"]

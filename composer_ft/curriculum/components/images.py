"""Read image files as a viewer shows them, and find the broken ones before training does."""

import contextlib
import fcntl
import functools
import io
import json
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL
import xxhash
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError
from tqdm import tqdm

from composer_ft.curriculum.components import Context
from composer_ft.errors import CurriculumError

BROKEN = "broken"
DEEP = "deep"
STRETCHED = "stretched"
TRANSPARENT = "transparent"
MANY_FRAMES = "many frames"
BAD_PROFILE = "bad profile"
NOT_SQUARE = "not square"

Findings = dict[str, list[int]]
"""For each of the traits above, the indices of the files that have it."""

_CACHE_LAYOUT = 1
_FILES_AT_A_TIME = 1024
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_USUAL_WHITES = (1, 255, 65535)
_PROFILE_MODES = {"L": "L", "LA": "L", "1": "L", "CMYK": "CMYK", "LAB": "LAB"}
_GREY_STEPS = {"L;2": 85, "L;4": 17}


def suffixes() -> set[str]:
    """The suffixes of the images that this Pillow decodes, with any plug-in that has been registered."""
    return {suffix for suffix, name in Image.registered_extensions().items() if name in _formats() or name == "MPO"}


def _formats() -> list[str]:
    """Pillow's formats of images. It also opens PostScript, video and arrays, which it gives other MIME types."""
    Image.init()
    return [name for name in Image.ID if Image.MIME.get(name, "").startswith("image/") or name == "QOI"]


def read(file: Path, is_legacy: bool) -> Image.Image:
    """Decode a file's first frame into RGB, or raise a ``CurriculumError`` that names it.

    Args:
        file: The image.
        is_legacy: Read it as edition 1 did, which clips deep images and ignores transparency and colour profiles.
    """
    try:
        with _decoded(file, is_legacy) as image:
            return ImageOps.exif_transpose(image).convert("RGB") if is_legacy else _as_in_a_viewer(image)
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise CurriculumError(f"The image {file} cannot be read: {_cause(error)}. Restore it, and run again.") from None


def why_broken(file: Path, is_legacy: bool) -> str | None:
    """Say why a file cannot be decoded, or return None if it can."""
    try:
        with _decoded(file, is_legacy, is_a_draft=True):
            return None
    except Exception as error:
        return _cause(error)


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it holds no image that Pillow knows"
    return getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__


@contextlib.contextmanager
def _decoded(file: Path, is_legacy: bool, is_a_draft: bool = False) -> Iterator[Image.Image]:
    if not file.stat().st_size:  # So is a pipe, on which opening would wait for ever.
        raise ValueError("it is empty")
    with Image.open(file, formats=None if is_legacy else _formats()) as image:
        image.info[NOT_SQUARE] = image.width != image.height  # A draft rounds the sides.
        if is_a_draft:
            image.draft(None, (1, 1))  # A JPEG is still read to its end, but at an eighth of its size.
        _scale_grey_key(image)
        image.load()
        yield image


def _scale_grey_key(image: ImageFile.ImageFile) -> None:
    """Pillow scales the greys of a 2-bit or 4-bit PNG to 8 bits, but not the one that is transparent."""
    if image.format == "PNG" and "transparency" in image.info:
        step = _GREY_STEPS.get(str(image.tile[0][3]))
        if step is not None and image.info["transparency"] * step <= 255:
            image.info["transparency"] *= step


def _as_in_a_viewer(image: Image.Image) -> Image.Image:
    # Pillow turns the image first, and then fails if it cannot write some camera's tags back.
    with contextlib.suppress(struct.error, SyntaxError, TypeError, ValueError, AttributeError):
        ImageOps.exif_transpose(image, in_place=True)
    colours = _in_srgb(_in_8_bits(image), image.info.get("icc_profile"))
    if not image.has_transparency_data:
        return colours
    return Image.composite(colours, Image.new("RGB", image.size, "white"), _opacity(image))


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale a deep image's values, which Pillow's own conversion would clip at 255."""
    if image.mode not in _DEEP_MODES:
        return image
    black, white = _nominal_range(image) or _range_of_values(image)
    scaled = (np.asarray(image, np.float64) - black) / ((white - black) or 1)
    return Image.fromarray(np.rint(np.nan_to_num(scaled).clip(0, 1) * 255).astype(np.uint8))


def _nominal_range(image: Image.Image) -> tuple[float, float] | None:
    """The values of black and white. 32-bit files do not say, so they get the least usual range that holds them."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        tags = getattr(image, "tag_v2", {})
        top = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
        return (top, 0) if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else (0, top)
    least, most = _range_of_values(image)
    return next(((0, white) for white in _USUAL_WHITES if least >= 0 and most <= white), None)


def _range_of_values(image: Image.Image) -> tuple[float, float]:
    values = np.asarray(image)
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 0)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB, Pillow warns of a palette's transparency.
    mode = _PROFILE_MODES.get(image.mode, "RGB")
    transform = _transform(profile, mode) if profile else None
    return image.convert("RGB") if transform is None else transform.apply(image.convert(mode))


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Make the conversion to sRGB. A profile that is damaged or meant for another mode is ignored, as viewers do."""
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


def _opacity(image: Image.Image) -> Image.Image:
    key = image.info.get("transparency")
    if image.mode in _DEEP_MODES:
        return Image.fromarray(np.asarray(image) != key).convert("L")
    if isinstance(key, tuple) and max(key) > 255:  # Pillow keeps the high byte of 16-bit colours, but all of the key.
        return Image.fromarray((np.asarray(image) != np.array(key) >> 8).any(axis=-1)).convert("L")
    return image.convert("RGBA").getchannel("A")


def survey(context: Context, files: Sequence[Path]) -> Findings:
    """Decode each file, unless the cache has what that found for the same paths, sizes and modification times."""
    entry = context.cache / f"images-{_key(files, context.is_legacy)}.json"
    if (findings := _cached(entry)) is not None:
        return findings
    with _locked(entry.with_suffix(".lock")):  # The first rank to come decodes, and the others find it done.
        if (findings := _cached(entry)) is not None:
            return findings
        findings = _decode_all(files, context.is_legacy)
        if BROKEN not in findings:  # The cause may pass with the file unchanged, as a lack of permission does.
            with contextlib.suppress(OSError):
                entry.write_text(json.dumps(findings))
        return findings


def _key(files: Sequence[Path], is_legacy: bool) -> str:
    digest = xxhash.xxh3_128(repr((_CACHE_LAYOUT, PIL.__version__, is_legacy)).encode())
    for file in files:
        with contextlib.suppress(OSError):  # Decoding names it.
            status = file.stat()
            digest.update(repr((status.st_size, status.st_mtime_ns)).encode())
        digest.update(ascii(str(file)).encode())
    return digest.hexdigest()


def _cached(entry: Path) -> Findings | None:
    try:
        return dict(json.loads(entry.read_bytes()))
    except (OSError, ValueError):  # An entry that a kill has cut off is no JSON.
        return None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock if that is possible. Images need no cache, so one that cannot be written must not end the run."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.lockf(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
        yield


def _decode_all(files: Sequence[Path], is_legacy: bool) -> Findings:
    findings: Findings = {}
    traits_of = functools.partial(_traits, is_legacy=is_legacy)
    bar = tqdm(desc="Checking images", total=len(files), unit=" files", delay=2, leave=False, disable=None)
    with ThreadPoolExecutor() as pool, bar:
        for start in range(0, len(files), _FILES_AT_A_TIME):  # The pool would queue a task for every file at once.
            for index, traits in enumerate(pool.map(traits_of, files[start : start + _FILES_AT_A_TIME]), start):
                for trait in traits:
                    findings.setdefault(trait, []).append(index)
                bar.update()
    return findings


def _traits(file: Path, is_legacy: bool) -> list[str]:
    try:
        with _decoded(file, is_legacy, is_a_draft=True) as image:
            traits = {NOT_SQUARE: image.info[NOT_SQUARE]} | ({} if is_legacy else _alterations(image))
            traits[MANY_FRAMES] = _has_more_frames(image)
    except Exception:
        return [BROKEN]
    return [trait for trait, is_there in traits.items() if is_there]


def _alterations(image: Image.Image) -> dict[str, bool]:
    is_deep = image.mode in _DEEP_MODES
    profile = image.info.get("icc_profile")
    mode = "L" if is_deep else _PROFILE_MODES.get(image.mode, "RGB")
    return {
        DEEP: is_deep,
        STRETCHED: is_deep and _nominal_range(image) is None,
        TRANSPARENT: image.has_transparency_data and _opacity(image).getextrema()[0] != 255,
        BAD_PROFILE: profile is not None and bool(profile) and _transform(profile, mode) is None,
    }


def _has_more_frames(image: Image.Image) -> bool:
    """A camera's previews and Photoshop's layers are no frames. Damage after the first frame does no harm."""
    try:
        return image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False)
    except Exception:
        return True

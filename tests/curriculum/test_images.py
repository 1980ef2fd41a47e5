"""Folders of images: what a sample looks like, what is counted, and how a broken file is named."""

import os
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps
from torchvision import transforms

from composer_ft.curriculum.components import BadArgument, Context, images, paths
from composer_ft.curriculum.components.vision import image_folder
from composer_ft.errors import CurriculumError
from tests.curriculum.files import command, line_of, stage, write

WHITE = (255, 255, 255)
RED = (255, 0, 0)
GREY = (100, 100, 100)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 40, 3), dtype=np.uint8))


def save(place, name, image=NOISE, **options):
    file = place / "photos" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(image, bytes):
        file.write_bytes(image)
    else:
        image.save(file, **options)
    return file


def built(place, is_legacy=False):
    context = Context(place, place / "cache", 0, None, is_legacy=is_legacy)
    return image_folder(context, "photos", 2, mean=[0, 0, 0], std=[1, 1, 1]), context.notes


def halves(mode, left, right):
    image = Image.new(mode, (2, 2), left)
    image.paste(Image.new(mode, (1, 2), right), (1, 0))
    return image


def deep(dtype, left, right):
    return Image.fromarray(np.array([[left, right]] * 2, dtype))


def palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *GREY])
    return image


def upside_down():
    exif = Image.Exif()
    exif[0x0112] = 3
    return exif


def red_and_green_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")


def linear_grey():
    header = struct.pack(">I4xI4s4s4s12x4s88x", 156, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp")
    return header + struct.pack(">I4sII4s8x", 1, b"kTRC", 144, 12, b"curv")


def keyed_png(bits, colour_type, row, key):
    """Two rows of two pixels, at a depth that Pillow cannot write."""
    header = struct.pack(">IIBB3x", 2, 2, bits, colour_type)
    chunks = [b"IHDR" + header, b"tRNS" + key, b"IDAT" + zlib.compress((b"\0" + row) * 2), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


PLAIN = halves("RGB", RED, GREY)
FRAMES = {"save_all": True, "append_images": [Image.new("RGB", (2, 2))]}
LOOKS = {
    "16-bit.png": (deep("<u2", 65535, 25700), {}, [WHITE, GREY], "8 bits"),
    "16-bit.tif": (deep(">u2", 65535, 25700), {}, [WHITE, GREY], "8 bits"),
    "dark.pgm": (deep("<u2", 0, 255), {}, [(0, 0, 0), (1, 1, 1)], "8 bits"),
    "int.tif": (deep("i4", 65535, 25700), {}, [WHITE, GREY], "8 bits"),
    "float.tif": (deep("f4", np.nan, 100 / 255), {}, [(0, 0, 0), GREY], "8 bits"),
    "signed.tif": (deep("i4", -1000, 3000), {}, [(0, 0, 0), WHITE], "stretched"),
    "16-bit-key.png": (deep("<u2", 300, 25700), {"transparency": 300}, [WHITE, GREY], "on white"),
    "rgba.png": (halves("RGBA", (*RED, 0), (0, 0, 0, 155)), {}, [WHITE, GREY], "on white"),
    "opaque.png": (PLAIN.convert("RGBA"), {}, [RED, GREY], None),
    "la.png": (halves("LA", (0, 0), (100, 255)), {}, [WHITE, GREY], "on white"),
    "key.png": (PLAIN, {"transparency": RED}, [WHITE, GREY], "on white"),
    "4-bit-key.png": (keyed_png(4, 0, b"\x30", b"\0\3"), {}, [WHITE, (0, 0, 0)], "on white"),
    "48-bit-key.png": (keyed_png(16, 2, b"\1\2" * 3 + b"\x64" * 6, b"\1\2" * 3), {}, [WHITE, GREY], "on white"),
    "palette.png": (palette(), {}, [RED, GREY], None),
    "trns.png": (palette(), {"transparency": bytes([0, 254])}, [WHITE, GREY], "on white"),
    "key.GIF": (palette(), {"transparency": 0}, [WHITE, GREY], "on white"),
    "cmyk.tiff": (PLAIN.convert("CMYK"), {}, [RED, GREY], None),
    "1-bit.bmp": (halves("1", 0, 1), {}, [(0, 0, 0), WHITE], None),
    "turned.png": (PLAIN, {"exif": upside_down()}, [GREY, RED], None),
    "turned.tif": (PLAIN, {"exif": upside_down()}, [GREY, RED], None),
    "profile.png": (PLAIN, {"icc_profile": red_and_green_swapped()}, [(0, 255, 0), GREY], None),
    "grey-profile.png": (halves("L", 255, 32), {"icc_profile": linear_grey()}, [WHITE, GREY], None),
    "bad-profile.png": (PLAIN, {"icc_profile": b"none"}, [RED, GREY], "read as sRGB"),
    "animated.gif": (PLAIN, FRAMES, [RED, GREY], "first frame"),
    "animated.webp": (PLAIN, {"lossless": True, **FRAMES}, [RED, GREY], "first frame"),
    "pages.tif": (PLAIN, FRAMES, [RED, GREY], "first frame"),
    "grey.jfif": (Image.new("RGB", (2, 2), GREY), {}, [GREY, GREY], None),
    "grey.avif": (Image.new("RGB", (2, 2), GREY), {}, [GREY, GREY], None),
    "wide.jpg": (Image.new("RGB", (32, 31), GREY), {}, [GREY, GREY], "central square"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", LOOKS)
def test_an_image_looks_as_in_a_viewer_and_an_alteration_is_counted(tmp_path, name):
    image, options, expected, note = LOOKS[name]
    save(tmp_path, f"a/{name}", image, **options)
    dataset, notes = built(tmp_path)
    np.testing.assert_allclose(dataset[0][0][:, 0].T * 255, expected, atol=1.01)
    assert notes == [] if note is None else any(note in line and line.startswith("1 image is") for line in notes)


def test_every_file_that_is_left_out_is_counted(tmp_path):
    for name in ("a/1.png", "a/folder.png/2.png", "loose.png"):
        save(tmp_path, name)
    for name in ("a/notes.txt", "a/paper.pdf", "a/phone.HEIC", "a/._1.png"):
        save(tmp_path, name, b"text")
    (tmp_path / "photos/a/link").symlink_to(tmp_path)
    (tmp_path / "photos/b").symlink_to(tmp_path / "photos/a/folder.png")
    dataset, notes = built(tmp_path)
    assert [label for _, label in dataset] == [0, 0, 1]
    assert notes == [
        "1 file is left out, being hidden: a/._1.png",
        "1 file is left out, being a link to a folder from within a class: a/link",
        "2 files are left out, having no image's suffix: a/notes.txt, a/paper.pdf",
        "1 file is left out, being in a format that this Pillow cannot decode (convert to PNG or JPEG): a/phone.HEIC",
        "1 file is left out, being outside the class folders: loose.png",
    ]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_all_broken_files_are_named_before_training(tmp_path, is_legacy):
    save(tmp_path, "a/sound.jpg")
    os.truncate(save(tmp_path, "a/cut.jpg"), 900)
    os.truncate(save(tmp_path, "a/cut.png"), 900)
    save(tmp_path, "a/empty.png", b"")
    save(tmp_path, "a/page.jpg", b"<html>")
    (tmp_path / "photos/a/removed.png").symlink_to("nothing")
    causes = r"cut.jpg: .*truncated.*cut.png: .*empty.png: it is empty.*page.jpg: .*no image.*removed.png: No such"
    with pytest.raises(BadArgument, match=f"(?s)5 images are broken.*{causes}"):
        built(tmp_path, is_legacy=is_legacy)


def test_a_restart_decodes_nothing_until_a_file_changes(tmp_path, monkeypatch):
    file = save(tmp_path, "a/1.png", deep("<u2", 0, 9))
    dataset, notes = built(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(images.Image, "open", None)
        assert built(tmp_path)[1] == notes != []
    file.write_bytes(bytes(file.stat().st_size))
    os.utime(file, (1, 1))
    with pytest.raises(BadArgument, match=r"1\.png"):
        built(tmp_path)
    with pytest.raises(CurriculumError, match=r"1\.png cannot be read"):
        dataset[0]


def test_images_need_no_cache(tmp_path):
    save(tmp_path, "a/1.png")
    (tmp_path / "cache").touch()
    assert len(built(tmp_path)[0]) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_breaks_unnoticed_is_named_without_a_traceback(tmp_path, workers):
    photo, *_ = [save(tmp_path, f"{name}/1.jpg") for name in "abcd"]
    sets = {"photos": {"name": "image_folder", "path": "photos", "image_size": 2}}
    model = {"name": "mlp", "in_features": 12, "num_classes": 4}
    file = write(tmp_path, stage("photos", "1ep"), datasets=sets, model=model, num_workers=workers)
    built(tmp_path)
    before = photo.stat()
    photo.write_bytes(bytes(before.st_size))
    assert f"a.yaml:{line_of(file, 'path: photos')}: " in command("run", file).output
    os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    output = command("run", file).output
    assert f"The image {photo} cannot be read" in output
    assert "Traceback" not in output


@pytest.mark.filterwarnings("ignore:Palette images")
def test_a_begun_run_keeps_its_samples_and_pixels(tmp_path):
    files = [save(tmp_path, f"a/{name}", image, **options) for name, (image, options, *_) in sorted(LOOKS.items())]
    files = [file for file in files if file.suffix.lower() not in (".gif", ".jfif", ".avif")]
    dataset, notes = built(tmp_path, is_legacy=True)
    transform = transforms.Compose([transforms.Resize(2), transforms.CenterCrop(2), transforms.ToTensor()])
    for file, (sample, _) in zip(files, dataset, strict=True):
        with Image.open(file) as image:
            assert torch.equal(sample, transform(ImageOps.exif_transpose(image).convert("RGB")))
    assert dataset.digest == paths.digest_of_sizes(tmp_path / "photos", files)
    assert notes[0].startswith("4 files are left out, being in a format that the run began without")

import json
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import UserError
from tasks.reconstruction import metrics
from tasks.reconstruction.data.dataset import ClipConfig, Windows, all_frames, hold_out, load_crop, stack
from tasks.reconstruction.data.features import Extractor, FeatureSpace
from tasks.reconstruction.data.formats.keypoints import annotated_frames, crop_keypoints, read_annotations
from tasks.reconstruction.data.formats.layouts import find_clips, with_masks
from tasks.reconstruction.data.records import read_flow, read_mask
from tasks.reconstruction.data.splits import Reader
from tests.reconstruction.tiny import cartoon, write_video

MASK = np.array(cartoon()[1]) > 0


def read(path, **options):
    return Reader(ClipConfig(**options), lazy=True).clips([path])


def windows(path, **options):
    clips = read(path)
    space = FeatureSpace.fit(Extractor.of("color", "tiny", "none", 32, "cpu"), all_frames(clips))
    return Windows(clips, space.cache(all_frames(clips)), ClipConfig(**options), (16, 32))


def write_beside(folder, count):
    folder.mkdir(parents=True)
    for i in range(count):
        for picture, ending in zip(cartoon(i), ("rgb.jpg", "mask.png"), strict=True):
            picture.save(folder / f"{i:07d}_{ending}")
    return folder


def palette(ids):
    image = Image.fromarray(ids.astype(np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0] + [0, 128, 0] * 254)
    return image


def grey(values):
    return Image.fromarray(values.astype(np.uint8))


@pytest.mark.parametrize(
    "mask",
    [
        grey(MASK),
        grey(MASK * 180 + 20 * ~MASK),
        Image.fromarray(MASK),
        Image.fromarray(MASK.astype(np.uint16) * 65535),
        palette(MASK),
        palette(MASK * 255),
        grey(MASK[..., None] * [255, 255, 255]),
        grey(MASK[..., None] * [128, 0, 0]),
        grey(MASK[..., None] * [0, 0, 0, 255] + [9, 200, 9, 0]),
        grey(255 * MASK.repeat(2, 0).repeat(2, 1)),
    ],
    ids=["0-1", "soft", "1-bit", "16-bit", "palette", "palette-255", "rgb", "dark-red", "alpha", "double-size"],
)
def test_every_kind_of_mask_reads_the_same(tmp_path, mask):
    mask.save(write_video(tmp_path, 1) / "masks" / "0.png")
    found, known, others = read_mask(read(tmp_path)[0].frames[0])
    assert np.array_equal(found, MASK) and known.all() and not others


def test_several_objects_and_void(tmp_path, caplog):
    ids = 2 * MASK
    ids[:6, :6], ids[-2:] = 1, 255
    palette(ids).save(write_video(tmp_path, 2) / "masks" / "0.png")
    ids[:14] = 1  # now the larger, but the video stays with its object
    palette(np.where(np.arange(64) < 30, 0, ids) | (ids == 1)).save(tmp_path / "masks" / "1.png")
    first, second = read(tmp_path)[0].frames
    mask, known, _ = read_mask(first)
    assert np.array_equal(mask, MASK) and known.sum() == 46 * 64 and second.object_id == 2
    assert "several objects" in caplog.text
    assert read_mask(read(tmp_path, object_id=1)[0].frames[0])[0].sum() == 36


def test_a_post_does_not_cut_off_the_head_but_a_far_blob_is_dropped(tmp_path):
    cut = MASK & (np.arange(64) != 44)
    blob = cut.copy()
    blob[:5, :5] = True
    grey(255 * blob).save(write_video(tmp_path, 1) / "masks" / "0.png")
    assert np.array_equal(read_mask(read(tmp_path)[0].frames[0])[0], cut)


def test_a_few_bad_masks_are_skipped_and_named(tmp_path, caplog):
    masks = write_video(tmp_path, 11) / "masks"
    (masks / "1.png").unlink()
    Image.new("L", (64, 48)).save(masks / "2.png")
    Image.new("L", (48, 48), 255).save(masks / "3.png")
    (masks / "4.png").write_text("broken")
    (tmp_path / "frames" / "._0.png").write_text("resource fork")
    assert [frame.stem for frame in read(tmp_path)[0].frames] == ["0", "5", "6", "7", "8", "9", "10"]
    assert all(words in caplog.text for words in ("no mask", "empty mask", "proportions", "Cannot read", "4 of 11"))


def test_a_truncated_photo_is_skipped_and_a_turned_one_takes_either_mask(tmp_path):
    folder, exif = write_beside(tmp_path / "clip", 3), Image.Exif()
    exif[0x0112] = 6
    for i in (0, 1):
        cartoon()[0].save(folder / f"000000{i}_rgb.jpg", exif=exif)
    grey(255 * np.rot90(MASK, -1)).save(folder / "0000001_mask.png")
    (folder / "0000002_rgb.jpg").write_bytes((folder / "0000002_rgb.jpg").read_bytes()[:-200])
    as_stored, upright = (read_mask(frame)[0] for frame in read(folder)[0].frames)
    assert as_stored.shape == (64, 48) and np.array_equal(as_stored, upright)


def test_no_usable_masks_is_an_error(tmp_path):
    for mask in (write_video(tmp_path, 2) / "masks").iterdir():
        Image.new("L", (64, 48)).save(mask)
    with pytest.raises(UserError, match="2 x empty mask"):
        read(tmp_path)
    shutil.rmtree(tmp_path / "masks")
    with pytest.raises(UserError, match="frames but no masks"):  # which sends the Reader to find some
        with_masks(find_clips(tmp_path), tmp_path, None)


def test_davis_from_its_root_or_one_sequence(tmp_path):
    for name in ("bear", "goat"):
        video = write_video(tmp_path / name, 5)
        for old, new in (("frames", "JPEGImages"), ("masks", "Annotations")):
            for resolution in ("480p", "Full-Resolution"):
                shutil.copytree(video / old, tmp_path / "DAVIS" / new / resolution / name)
    assert [(clip.name, clip.species) for clip in read(tmp_path / "DAVIS")] == [("bear", "bear"), ("goat", "goat")]
    (train,), (val,), earlier, rule = hold_out(read(tmp_path / "DAVIS/JPEGImages/480p/goat"), 5)
    assert [frame.number for frame in val.frames] == [4] and earlier == {val.frames[0]: train.frames}
    assert len(train.frames) == 4 and rule == "the last 20% of each video, with no gap before it"


def test_fauna_layout_with_few_shot_species_and_back_views(tmp_path):
    write_beside(tmp_path / "large_scale/horse/train/0", 3)
    write_beside(tmp_path / "large_scale/horse/test/1", 2)
    write_beside(tmp_path / "few_shot_web/yak/train", 10)
    write_beside(tmp_path / "few_shot_web_back/yak/train", 1)
    write_beside(tmp_path / "few_shot_web/okapi/train", 2)
    train, val, *_ = hold_out(read(tmp_path), 5)
    sizes = [sorted((clip.species, len(clip.frames), clip.stills) for clip in part) for part in (train, val)]
    assert sizes[0] == [("horse", 3, False), ("okapi", 2, True), ("yak", 1, True), ("yak", 8, True)]
    assert sizes[1] == [("horse", 2, False), ("yak", 2, True)]
    shutil.rmtree(tmp_path / "large_scale"), shutil.rmtree(tmp_path / "few_shot_web/okapi")
    assert len(windows(tmp_path)) == 10 + 8


@pytest.mark.parametrize("text", ["7_1 -16 0 64 48 200 48 0.5", "\ufeff# box\r\n\r\n7,\t-1.6e1, 0,64,48,200,48\r\n"])
def test_a_box_file_marks_padding_as_unknown(tmp_path, text):
    (write_beside(tmp_path / "clip", 2) / "0000000_box.txt").write_text(text)
    boxed, plain = (read_mask(frame)[1] for frame in read(tmp_path)[0].frames)
    assert not boxed[:, :17].any() and boxed[:, 17:].all() and plain.all()


@pytest.mark.parametrize("channels", [6, 16])
def test_feature_files_keep_their_channel_order(tmp_path, channels):
    values = 10 * np.arange(18).reshape(6, 3)[: -(-channels // 3)]
    grey(np.tile(values.repeat(8, 0), (8, 1, 1))).save(write_beside(tmp_path / "a", 1) / f"0000000_feat{channels}.png")
    maps = Extractor.of("files", "tiny", "none", 32, "cpu")(read(tmp_path)[0].frames[0])
    np.testing.assert_allclose(maps[:, 16, 16], 10 * np.arange(channels) / 127 - 1, atol=1e-5)


def test_cub(tmp_path):
    names = [f"001.Some Bird/{i}" for i in range(3)]
    for name in names:
        for picture, path in zip(cartoon(), (f"CUB/images/{name}.jpg", f"segmentations/{name}.png"), strict=True):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            picture.convert("L").save(tmp_path / path)
    (tmp_path / "CUB/images.txt").write_text("".join(f"{i} {name}.jpg\r\n" for i, name in enumerate(names, start=1)))
    (tmp_path / "CUB/train_test_split.txt").write_text("1 1\n2,0\n\n3\t1\n")
    (train,), (val,), *_ = hold_out(read(tmp_path / "CUB"), 5)
    assert [frame.stem for frame in train.frames + val.frames] == ["0", "2", "1"] and train.stills


def test_windows(tmp_path, caplog):
    write_video(tmp_path, 4)
    sweep = windows(tmp_path, sampling="sweep")
    assert [sweep.frames(i, None)[0].number for i in range(len(sweep))] == [0, 1, 2, 2, 1, 0]
    assert (len(windows(tmp_path)), len(windows(tmp_path, sampling="random"))) == (3, 1)
    masks = windows(tmp_path, window=6).sample(0, None)["mask"]
    assert len(masks) == 6 and np.array_equal(masks[3], masks[5]) and "last frames repeat" in caplog.text
    assert [frame.number for frame in read(tmp_path, skip_first=1, max_frames=2)[0].frames] == [1, 2]
    with pytest.raises(UserError, match="long enough"):
        read(tmp_path, skip_last=2, min_frames=3)


def write_png16(path, values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


def test_flow_pngs_keep_all_16_bits(tmp_path):
    values = np.random.default_rng(0).integers(65536, size=(5, 7, 3))
    write_png16(tmp_path / "a.png", values)
    np.testing.assert_allclose(read_flow(tmp_path / "a.png")[1], values[..., 1] / 65535 - 0.5, atol=1e-7)
    grey(values >> 8).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="16-bit"):
        read_flow(tmp_path / "a.png")


def test_flow_is_relative_to_the_moving_crop_and_flips_with_it(tmp_path):
    (write_video(tmp_path, 2) / "flow").mkdir()
    grey(255 * np.roll(MASK, 3, 1)).save(tmp_path / "masks" / "1.png")
    motion = np.tile(np.float32([5, 1]), 48 * 64).tobytes()
    (tmp_path / "flow" / "0.flo").write_bytes(b"PIEH" + struct.pack("<ii", 64, 48) + motion)
    data = windows(tmp_path)
    samples = [data.sample(0, np.random.default_rng(seed)) for seed in range(6)]
    pixels = {tuple((s["flow"][0, :, 16, 16] * data.clips[0].frames[0].box.side / 2).round(2)) for s in samples}
    assert pixels == {(2, 1), (-2, 1)} and samples[0]["has_flow"].tolist() == [1, 0]


def test_keypoints_of_another_resolution_are_scaled_and_swapped_ones_refused(tmp_path):
    clip = read(write_video(tmp_path / "walk", 2))[0]

    def load(joints):
        entries = [{"image_path": f"x\\walk\\0000{i}.jpg", "joints": joints, "visibility": [1, 1]} for i in (0, 1)]
        (tmp_path / "k.json").write_text(json.dumps(entries))
        annotations = read_annotations(tmp_path / "k.json")
        return crop_keypoints("walk", annotated_frames(clip, annotations), annotations, 54).points

    torch.testing.assert_close(load([[135, 515], [235, 145]]), load([[13, 51], [23, 14]]), atol=0.1, rtol=0)
    with pytest.raises(UserError, match="row, column"):
        load([[51, 13], [14, 23]])


def test_real_samples_reproduce_the_published_baselines(samples):
    root = samples / "reconstruction"
    reader = Reader(ClipConfig(), root / "BADJA/joint_annotations")
    data = reader.split([root / "DAVIS/JPEGImages/270p/camel"], {})[1]["val"]
    (clip,) = data.clips
    masks = torch.from_numpy(stack([load_crop(frame, None, 8, 128) for frame in clip.frames])["mask"]) > 0.5
    ellipse = metrics.mask_iou(metrics.moment_ellipse(masks), masks, masks | True).mean()
    stay_put = crop_keypoints("camel", data.keypoint_frames(clip), data.annotations, 128).stay_put().float().mean()
    assert (len(clip.frames), ellipse.item(), stay_put.item()) == pytest.approx((18, 0.672, 0.585), abs=0.005)
    assert all(frame.features and frame.bounds for frame in read(root / "layout_3danimals")[0].frames)


def test_real_palette_masks_of_another_size(samples, tmp_path):
    root = samples / "reconstruction"
    shutil.copytree(root / "palette_masks/camel", tmp_path / "masks")
    (tmp_path / "frames").mkdir()
    shutil.copy(root / "DAVIS/JPEGImages/270p/camel/00060.jpg", tmp_path / "frames")
    found = read_mask(read(tmp_path)[0].frames[0])[0]
    truth = np.array(Image.open(root / "DAVIS/Annotations/270p/camel/00060.png")) > 0
    assert (found & truth).sum() / (found | truth).sum() > 0.7


def test_a_palette_of_greys_is_read_by_its_colors(tmp_path):
    folder = write_beside(tmp_path / "clip", 1)
    image = Image.fromarray((~MASK).astype(np.uint8)).convert("P")
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save(folder / "0000000_mask.png")
    assert np.array_equal(read_mask(find_clips(folder)[0].frames[0])[0], MASK)


def test_a_video_keeps_its_animal_when_a_larger_one_enters(tmp_path):
    folder = write_beside(tmp_path / "clip", 3)
    for i in range(3):
        palette(np.where(MASK, 1, 2 if i else 0)).save(folder / f"{i:07d}_mask.png")
    assert [frame.object_id for frame in with_masks(find_clips(folder), folder, None)[0].frames] == [1, 1, 1]

"""Rows with images: their forms, their tokens and pixels, bad ones, and the stream's promises."""

import base64
import io
import json
import os
from dataclasses import replace

import numpy as np
import PIL.Image
import pyarrow.parquet as pq
import pytest

import packing
from packing.core.columns import IMAGE_KEYS
from packing.core.errors import PackingError
from packing.core.image_spans import PIXELS, spans_of
from packing.core.tokens import IGNORE, Packs
from packing.formats.chat.conversation import Chat, add_turns
from packing.formats.chat.placeholders import RowImages, place_images
from packing.model.vision import tower_inputs
from packing.runtime.pipeline import ray_blocks
from packing.runtime.placement import Pool
from packing.sources import image_files as files
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import split_step
from packing.stream.branch import branch_cursor
from packing.stream.cursor import Address
from packing.stream.local import local_blocks
from packing.stream.pack import decoding
from tests.checkpoint.stored import stored_and_read
from tests.model.tiny import CPU
from tests.pictures import IMAGE, chats, inputs_of, loaded, picture, processor_of, write_chats
from tests.support import config_of, documents_of, epoch_of, segments_of, spec_of, steps_of, write

PNG = picture(0, (40, 24))


@pytest.fixture(scope="module")
def qwen(vlm):
    return vlm("Qwen2.5-VL")


def turns(question, answer="a cat"):
    answer = text(answer) if isinstance(question, list) else answer
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def text(words):
    return [{"type": "text", "text": words}]


def parts(**image):
    return turns([{"type": "image", **image}, {"type": "text", "text": "What?"}])


def lines(folder, *rows):
    (folder / "data/pictures").mkdir(parents=True, exist_ok=True)
    (folder / "data/pictures/a.png").write_bytes(PNG)
    (folder / "data/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "data"


def digest_of(model, source, **data):
    return epoch_of(config_of(model, source, **data))[0].digest()


A = "pictures/a.png"
SHAREGPT = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "a cat"}]
BASE64 = base64.b64encode(PNG).decode()
DATA_URI = f"data:image/png;base64,{BASE64}"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": parts(), "images": [A]},
        {"messages": parts(index=0, text=None), "images": [{"path": A, "bytes": None}]},
        {"messages": parts(image=A)},
        {"messages": parts(path="pictures\\a.png")},
        {"messages": parts(type="image_url", image_url={"url": DATA_URI})},
        {"messages": parts(base64=BASE64)},
        {"messages": parts(source={"type": "base64", "media_type": "image/png", "data": BASE64})},
        {"messages": parts(), "image": BASE64},
        {"prompt": json.dumps(parts(image=A)[:1]), "completion": "a cat"},
        {"messages": json.dumps(parts()), "Images": json.dumps([A])},
        {"messages": turns("What?"), "image": A},
        {"conversations": SHAREGPT, "image": f"./pictures/../{A}"},
        {"instruction": "<image>What?", "output": "a cat", "images": [A]},
        {"prompt": parts()[:1], "completion": "a cat", "image": A},
    ],
)
def test_every_way_to_write_a_row_gives_the_same_tokens_and_image(qwen, tmp_path, row):
    stored = write(tmp_path / "a.parquet", messages=[parts()], image=[{"bytes": PNG, "path": "gone.png"}])
    assert digest_of(qwen, lines(tmp_path, row)) == digest_of(qwen, stored)


def test_a_table_may_name_its_images(qwen, tmp_path):
    expected = digest_of(qwen, folder := lines(tmp_path, {"messages": parts(image=A)}))
    (folder / "rows.csv").write_text(f"instruction,output,file\nWhat?,a cat,{A}\n")
    assert digest_of(qwen, {"path": str(folder / "rows.csv"), "columns": {"image": "file"}}) == expected


@pytest.mark.parametrize("family", ["SmolVLM", "LLaVA", "Qwen3-VL", "Gemma 3", "Gemma 4"])
def test_pixels_travel_as_bytes_and_become_the_processors_own(vlm, tmp_path, family):
    rows = chats(8)
    spec = spec_of(config_of(vlm(family), write_chats(tmp_path / "a.parquet", rows), seq_len=224, packing="none"))
    packs_with_images = [step.packs for step in steps_of(spec, 1) if step.info.images]
    assert len(packs_with_images) == sum(bool(images) for _, images in rows) > 0
    for packs in packs_with_images:
        expected = inputs_of(processor_of(vlm(family)), *rows[packs.origins["row"][0]])
        images = packs.images_in_order()
        assert all(image.inputs[PIXELS].dtype == np.uint8 and image.file is None for image in images)
        for name, values in tower_inputs(images, spec.processor.setup, CPU).items():
            assert np.allclose(values, expected[name], atol=1e-5), name


@pytest.mark.parametrize(("family", "targets"), [("SmolVLM", "all"), ("Qwen3-VL", "all"), ("LLaVA", "assistant")])
def test_no_token_of_an_image_is_a_target(vlm, tmp_path, family, targets):
    source = lines(tmp_path, {"messages": parts(image=A)})
    tokenizer = processor_of(vlm(family)).tokenizer
    ((ids, labels),) = documents_of(config_of(vlm(family), source, targets=targets))
    expected = "user\nWhat?<|end|>\n<|turn|>assistant\na cat<|end|>\n" if targets == "all" else "a cat <|end|>"
    assert IMAGE in ids and tokenizer.decode([label for label in labels if label != IGNORE]) == expected


def test_a_template_that_knows_no_images_gets_the_processors_mark(qwen, tmp_path):
    tree = config_of(qwen, lines(tmp_path, {"messages": parts(image=A)}), chat_template="alpaca", seq_len=128)
    written = processor_of(qwen).tokenizer.decode(documents_of(tree)[0][0])
    assert f"<|vision_start|>{'<image>' * 15}<|vision_end|>What?" in written


def _saved(mode, kind, orientation=None, **options):
    image = PIL.Image.open(io.BytesIO(PNG)).convert(mode)
    file = io.BytesIO()
    if orientation:
        options["exif"] = image.getexif()
        options["exif"][0x0112] = orientation
    image.save(file, kind, **options)
    return file.getvalue()


def test_rotation_and_colours_are_those_of_transformers_loader(qwen, tmp_path):
    images = [_saved("RGB", kind, turn) for kind in ("JPEG", "PNG", "WEBP", "TIFF") for turn in (3, 6)]
    images += [_saved("CMYK", "JPEG"), _saved("P", "GIF"), _saved("L", "BMP")]
    images += [_saved(mode, "PNG") for mode in ("RGBA", "1", "I;16")]
    spec = spec_of(
        config_of(qwen, write_chats(tmp_path / "a.parquet", [(parts(), [image]) for image in images]), packing="none")
    )
    steps = list(steps_of(spec, 1))
    assert len(steps) == len(images)
    for packs in (step.packs for step in steps):
        expected = inputs_of(processor_of(qwen), parts(), [images[packs.origins["row"][0]]])
        inputs = tower_inputs(packs.images_in_order(), spec.processor.setup, CPU)
        assert all(np.allclose(values, expected[name], atol=1e-5) for name, values in inputs.items())


def _decoded(mode, pixels, kind="PNG", **options):
    image = PIL.Image.new(mode, (len(pixels), 1))
    if mode == "P":
        image.putpalette([0, 0, 0, 1, 1, 1])
    image.putdata(pixels)
    file = io.BytesIO()
    image.save(file, kind, **options)
    return np.asarray(files.decode(file.getvalue()))[0, :, 0].tolist()


def test_ink_on_a_transparent_image_stays_visible_and_sixteen_bits_are_scaled():
    for kind in ("PNG", "TIFF", "WEBP"):
        assert _decoded("RGBA", [(0, 0, 0, 0), (1, 1, 1, 255)], kind, lossless=True) == [255, 1]
    assert _decoded("LA", [(0, 0), (0, 255), (0, 51)]) == [255, 0, 204]
    assert _decoded("P", [0, 1], transparency=0) == _decoded("P", [0, 1], "GIF", transparency=0) == [255, 1]
    assert _decoded("L", [0, 1], transparency=0) == [255, 1]
    assert _decoded("RGBA", [(255, 255, 255, 0), (255, 255, 255, 255)]) == [0, 255]
    assert _decoded("I;16", [0, 257 * 100, 65535]) == [0, 100, 255]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": SHAREGPT, "image_path": A}, r"without those in 'image_path' .*columns: \{image: image_path"),
        ({"conversations": SHAREGPT, "file": A}, r"1 marks and 0 images: .*columns: \{image"),
        ({"prompt": "<image> It is", "completion": " a cat", "file": A}, "images need `as_chat`"),
        ({"text": "a cat", "image": A}, "without those in 'image' .*ignore_columns"),
    ],
)
def test_an_image_that_would_not_be_read_is_refused_unless_it_is_ignored(qwen, tmp_path, row, message):
    table = write(tmp_path / "a.parquet", **{name: [cell] for name, cell in row.items()})
    for path in (str(lines(tmp_path, row)), table):
        with pytest.raises(PackingError, match=message):
            epoch_of(config_of(qwen, path))
    assert epoch_of(config_of(qwen, {"path": table, "ignore_columns": ["image", "image_path"]}))[1].rows == 1


def test_the_letters_of_a_mark_in_an_answer_are_text():
    chat = add_turns(Chat(), turns("<image>What?", "An <image> tag"), "messages")
    place_images(chat, RowImages([A], from_column=True))
    assert [message["content"] for message in chat.messages] == ["\ud801What?", "An <image> tag"]


def test_the_rejected_side_has_the_rejected_images(qwen, tmp_path):
    other = picture(1, (40, 24))
    row = {"messages": turns("<image>What?"), "rejected_response": "a cat", "images": [A]}
    folder = lines(tmp_path, row, row | {"rejected_images": ["pictures/b.png"]})
    (folder / "pictures/b.png").write_bytes(other)
    packs, counts = epoch_of(config_of(qwen, folder, seq_len=128, train={"objective": "dpo"}))
    assert [image.key for image in packs.images_in_order()] == [files.key_of(PNG), files.key_of(other)]
    assert counts.dropped_rows == 1


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"image": "pictures/gone.png"}, "an image's file is missing .*gone.png"),
        ({"image": "pictures"}, "an image's file is missing"),
        ({"image": "pictures/cut.jpg"}, "cannot be decoded .*cut.jpg: image file is truncated"),
        ({"image": "pictures/words.png"}, "cannot be decoded .*words.png: it is none of JPEG"),
        ({"image": "pictures/huge.png"}, "over Pillow's limit of 100,000 pixels"),
        ({"image": "pictures/thin.png"}, "the model's processor refuses an image"),
        ({"image": "pictures/line.png"}, "over the limit of 500 to 1"),
        ({"image": "../secret.png"}, "leads out of the source's folder"),
        ({"image": "pictures/link.png"}, "leads out of the source's folder"),
        ({"image": "/etc/hostname"}, "leads out of the source's folder"),
        ({"image": "s3://elsewhere/a.png"}, "leads out of the source's folder"),
        ({"image": "https://example.invalid/a.png"}, "web address, and those are never fetched"),
        ({"images": [A, 5]}, "neither a path nor a file's bytes"),
        ({"images": [A, A]}, r"marks do not match its images \(1 marks and 2 images"),
        ({}, r"marks do not match its images \(1 marks and 0 images"),
        ({"image": A, "messages": turns("<image><image>")}, r"marks do not match its images \(2 marks and 1 images"),
        ({"image": A, "videos": ["a.mp4"]}, "'videos' holds video, which is unsupported"),
        ({"messages": turns([{"type": "audio", "audio": "a.wav"}])}, r"a part that is not text \(audio"),
    ],
)
def test_a_bad_image_is_a_bad_row_that_is_named_or_counted(qwen, tmp_path, monkeypatch, row, reason):
    good = {"messages": parts(), "image": A}
    folder = lines(tmp_path, good, {"messages": parts(), **row}, good)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 100_000 if "huge" in str(row) else 10**8)
    made = {
        "cut.jpg": picture(1, (64, 64), "JPEG")[:-900],
        "words.png": b"\xff not one",
        "thin.png": picture(1, (900, 2)),
        "line.png": picture(1, (1, 501)),
    }
    made |= {"huge.png": picture(1, (400, 300)), "../../secret.png": PNG}
    for name, data in made.items():
        (folder / "pictures" / name).write_bytes(data)
    os.symlink(tmp_path / "secret.png", folder / "pictures/link.png")
    with pytest.raises(PackingError, match=rf"rows\.jsonl, (row 1|line 2).*{reason}"):
        epoch_of(config_of(qwen, folder, seq_len=128))
    packs, counts = epoch_of(config_of(qwen, folder, seq_len=128, bad_rows="skip"))
    assert sorted(packs.origins["row"]) == [0, 2] and (counts.rows, counts.skipped_rows, counts.images) == (3, 1, 2)
    assert counts.input_tokens == counts.tokens == len(packs.ids) and counts.image_tokens == (packs.ids == IMAGE).sum()


def test_image_root_is_where_else_a_path_may_lead(qwen, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/b.png").write_bytes(PNG)
    names = ["b.png", f"file://{tmp_path}/elsewhere/b.png", A]
    source = {"path": str(lines(tmp_path, *({"messages": parts(image=name)} for name in names)))}
    assert epoch_of(config_of(qwen, source, bad_rows="skip"))[1].images == 1
    assert epoch_of(config_of(qwen, source | {"image_root": str(tmp_path / "elsewhere")}))[1].images == 3
    with pytest.raises(PackingError, match=r"`image_root` of 'data'.*does not exist"):
        spec_of(config_of(qwen, source | {"image_root": str(tmp_path / "nowhere")}))


def test_a_placeholder_in_a_text_is_a_bad_row_beside_images(qwen, tmp_path):
    plain = write(tmp_path / "text.parquet", text=["a cat", "an <image> of a cat"])
    with pytest.raises(PackingError, match=r"text\.parquet, row 1.*a placeholder token, and no image"):
        epoch_of(config_of(qwen, lines(tmp_path, {"messages": parts(image=A)}), plain))


def test_a_model_without_a_tower_refuses_images(model, tmp_path):
    source = lines(tmp_path, {"messages": turns("What?"), "image": A})
    with pytest.raises(PackingError, match=r"'image' holds more than text.*need a vision-language model"):
        epoch_of(config_of(model, source, chat_template="alpaca"))


def test_the_processors_options_set_the_length_and_an_unknown_one_is_refused(qwen, tmp_path):
    source = lines(tmp_path, {"messages": parts(image=A)})
    tokens = [
        epoch_of(config_of(qwen, source, processor_kwargs=options))[1].image_tokens
        for options in ({}, {"max_pixels": 400})
    ]
    assert tokens == [15, 3]
    with pytest.raises(PackingError, match=r"has no option 'max_pixel'\. Did you mean 'max_pixels'"):
        spec_of(config_of(qwen, source, processor_kwargs={"max_pixel": 400}))


@pytest.mark.parametrize("data", [{}, {"packing": "wrap"}, {"targets": "all", "overlong": "truncate"}])
def test_an_image_is_never_cut(qwen, tmp_path, data):
    rows = [([*turns(text("a" * n)), *parts()], [PNG]) for n in range(1, 12)]
    rows += [(turns([*text("b" * n), {"type": "image"}]), [PNG]) for n in range(1, 30, 2)]
    packs, counts = epoch_of(config_of(qwen, write_chats(tmp_path / "a.parquet", rows), seq_len=44, **data))
    held = {ids.count(IMAGE) for _, ids, _ in segments_of(packs)}
    assert held == {0, 15} and counts.truncated_rows and counts.images * 15 == counts.image_tokens
    with pytest.raises(PackingError, match="A row with images is never split"):
        epoch_of(config_of(qwen, tmp_path / "a.parquet", seq_len=44, overlong="split"))


@pytest.fixture(scope="module")
def mixed(qwen, corpus, tmp_path_factory):
    """Images, some of them damaged, beside text; in several blocks, and with a change of weights."""
    rows = chats(60)
    for at in range(1, 60, 12):
        rows[at] = (rows[at][0], [picture(at, (64, 64), "JPEG")[:-900]])
    pictures = write_chats(tmp_path_factory.mktemp("mixed") / "pictures.parquet", rows, group=8)
    sources = [{"path": pictures, "weight": [[0, 3], [2500, 1]]}, {"path": str(corpus), "weight": 1, "max_rows": 20}]
    return config_of(qwen, *sources, seq_len=128, block_bytes=80_000, bad_rows="skip")


def test_a_resume_at_any_step_gives_the_same_and_decodes_no_image_that_it_skips(mixed, monkeypatch):
    spec = spec_of(mixed)
    decode = files.decode
    decoded = []
    steps = list(steps_of(spec, 3))
    last = steps[-1].info.cursor
    assert last.counts[0].skipped_rows >= 5 and sum(counts.tokens for counts in last.counts) == last.tokens
    assert last.counts[0].images == sum(step.info.images for step in steps) and last.address.stage == 1
    assert any(len(set(step.packs.slice(i, i + 1).source_ids)) > 1 for step in steps for i in range(len(step.packs)))
    monkeypatch.setattr(files, "decode", lambda data: (decode(data), decoded.append(files.key_of(data)))[0])
    for number, step in enumerate(steps[:-1], 1):
        decoded.clear()
        rest = list(steps_of(spec, 3, cursor=stored_and_read(step.info.cursor)))
        assert [later.info for later in rest] == [later.info for later in steps[number:]]
        assert set(decoded) == {key for later in rest for key in later.packs.images}


def test_a_branch_from_inside_a_block_replays_no_row(qwen, tmp_path):
    tree = config_of(qwen, write_chats(tmp_path / "a.parquet", chats(30)), seq_len=128)
    before = list(steps_of(spec_of(tree), 2))[:3]
    spec = spec_of(tree | {"data": tree["data"] | {"seq_len": 160}})
    after = steps_of(spec, 2, cursor=branch_cursor(spec, before[-1].info.cursor, ["a"], [0]))
    steps = [*before, *after]
    assert sorted(row for step in steps for row in step.packs.origins["row"]) == list(range(30))
    end = steps[-1].info.cursor
    assert [(counts.rows, counts.tokens, counts.target_tokens) for counts in end.counts] == [
        (30, end.tokens, end.target_tokens)
    ]


@pytest.mark.parametrize("is_sampled", [True, False])
def test_a_replaced_image_file_is_noticed_by_a_state(qwen, tmp_path, monkeypatch, is_sampled):
    folder = lines(tmp_path, *({"messages": parts(image=f"pictures/{row}.png")} for row in range(12)))
    for row in range(12):
        (folder / f"pictures/{row}.png").write_bytes(picture(row, (40, 24)))
    if not is_sampled:
        monkeypatch.setattr("packing.stream.read.sample._TOKENIZED_ROWS", 1)
    config = config_of(qwen, folder / "rows.jsonl", train={"packs_per_step": 1})
    batches = packing.Batches(config)
    next(iter(batches))
    state = batches.state_dict()
    packing.Batches(config).load_state_dict(state)

    (sampled,) = state["stream"]["image_files"]
    row = next(row for row in range(12) if (f"pictures/{row}.png of rows.jsonl" in sampled) == is_sampled)
    (folder / f"pictures/{row}.png").write_bytes(picture(99, (40, 24)))
    message = f"the image pictures/{row}.png of rows.jsonl has changed" if is_sampled else "an image file has changed"
    with pytest.raises(PackingError, match=message):
        packing.Batches(config).load_state_dict(state)


def test_the_cache_is_hit_and_follows_an_image_that_is_replaced(qwen, tmp_path):
    folder = lines(tmp_path, {"messages": parts(image=A)})
    cached = config_of(qwen, folder, cache_dir=str(tmp_path / "cache"))
    for misses in (1, 0, 1):
        packs, counts = epoch_of(cached)
        assert (counts.cache_misses, counts.cache_hits) == (misses, 1 - misses)
        assert packs.digest() == digest_of(qwen, folder)
        (folder / A).write_bytes(PNG if misses else picture(1, (24, 24)))


def test_rows_that_differ_only_in_their_images_are_held_out_apart(qwen, tmp_path):
    source = write_chats(tmp_path / "a.parquet", [(parts(), [picture(seed)]) for seed in range(40)])
    assert 8 < epoch_of(config_of(qwen, source, holdout=0.5))[1].rows < 32


def test_the_ranks_are_balanced_with_the_towers_work(qwen, tmp_path):
    rows = [(turns(text("x" * 17 + "What?")), [])] * 2 + [(parts(), [PNG])] * 2
    (step,) = steps_of(spec_of(config_of(qwen, write_chats(tmp_path / "a.parquet", rows), packing="none")))
    step = replace(step, packs=step.packs.take(np.argsort(step.packs.origins["row"])[[0, 2, 1, 3]]))
    cost = Cost.from_model_config(loaded(qwen).config, tower_trains=True)

    def images(cost):
        return [sum(batch.image_counts.sum() for batch in share.micro_batches) for share in split_step(step, 2, cost)]

    assert len(set(step.packs.lengths)) == 1 and images(replace(cost, tower=None)) == [0, 2] and images(cost) == [1, 1]


def test_inspect_counts_images_and_shows_them(mixed, tmp_path):
    result = packing.inspect(mixed, html=tmp_path / "page.html", full=True)
    packs = Packs.join([step.packs for step in steps_of(spec_of(mixed))])
    assert (result["packs"], result["images"]) == (len(packs), len(spans_of(packs.columns[IMAGE_KEYS]).keys))
    assert result["image_tokens"] == (packs.ids == IMAGE).sum() and result["skipped_rows"] >= 5
    page = (tmp_path / "page.html").read_text()
    assert "image tokens" in page and 'src="data:image/jpeg;base64,' in page and "&lt;image&gt; × " in page
    assert len(packing.inspect(mixed, row="pictures:3")["segments"][0]["thumbnails"]) == 2
    assert "image file is truncated" in packing.inspect(mixed, row="pictures:1")["notes"][0]


def test_actors_give_the_same_parts_in_batches_of_bounded_bytes(mixed, cluster, monkeypatch):
    spec = spec_of(mixed)
    local = list(local_blocks(spec, Address(), 1))
    remote = list(ray_blocks(spec, local[3].address, 1, Pool(2, 2)))
    assert [(block.address, block.counts, block.packs.digest()) for block in remote] == [
        (block.address, block.counts, block.packs.digest()) for block in local[3:]
    ]
    monkeypatch.setattr(decoding, "BATCH_BYTES", 20_000)
    sizes = [
        [sum(image.values for image in part.packs.images.values()) for part in batch]
        for batch in decoding.in_batches(local)
    ]
    assert len(sizes) > 3 and all(sum(batch_sizes[:-1]) < 20_000 for batch_sizes in sizes)


def test_packed_output_holds_the_images_and_trains_the_same(qwen, model, cluster, tmp_path):
    tree = config_of(qwen, write_chats(tmp_path / "a.parquet", rows := chats(24)), seq_len=128)
    manifest = packing.pack(tree, out=tmp_path / "out")
    packs, _ = epoch_of(tree)
    stored = [image["bytes"] for images in pq.read_table(tmp_path / "out")["images"].to_pylist() for image in images]
    assert sorted(stored) == sorted(image for _, images in rows for image in images) and manifest["images"] == len(
        stored
    )
    again = config_of(qwen, tmp_path / "out", seq_len=128, shuffle=False)
    assert Packs.join([step.packs for step in steps_of(spec_of(again))]).digest() == packs.digest()
    with pytest.raises(PackingError, match="placeholder tokens, where the processor makes"):
        epoch_of(again | {"data": again["data"] | {"processor_kwargs": {"max_pixels": 200}}})
    short = packing.pack(tree, out=tmp_path / "short", max_tokens=300)
    assert 300 <= short["tokens"] < 428 and short["rows"] == sum(
        map(len, pq.read_table(tmp_path / "short")["rows"].to_pylist())
    )

"""Pictures and speech, against transformers' own processing and jiwer."""

import json

import datasets
import jiwer
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers as hf
from PIL import Image
from task_runs import measured, values

import sparseframe as sf
import tiny_models

pytestmark = pytest.mark.usefixtures("untimed")

PROCESSOR = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})
NAMES = {0: "tabby, tabby cat", 1: "sea lion"}


def classifier():
    config = hf.ViTConfig(**tiny_models.SIZE, image_size=16, patch_size=8, id2label=NAMES, initializer_range=0.5)
    return hf.ViTForImageClassification(config).eval()


@pytest.fixture
def pictures(tmp_path):
    """By their paths, in class folders. Some are grey, have an alpha channel, or lie on their side."""
    found = {}
    for k in range(12):
        path = tmp_path / "pictures" / ("tabby_cat", "Sea lion")[k % 2] / f"{k}.{'PNG' if k % 3 else 'png'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(np.random.default_rng(k).integers(256, size=(5, 3 + k, 3), dtype=np.uint8))
        exif = Image.Exif()
        exif[0x0112] = 6 if k % 4 else 1
        picture.convert(("RGB", "L", "RGBA")[k % 3]).save(path, exif=exif)
        found[path] = k % 2
    (tmp_path / "pictures/.DS_Store").write_text("x")
    return found


def test_every_form_of_pictures_gives_the_accuracy_of_transformers(pictures, tmp_path):
    model = classifier()
    lines = [f"{str(path.relative_to(tmp_path)).replace('/', chr(92))};{label}" for path, label in pictures.items()]
    (tmp_path / "a.csv").write_text("\n".join(["File_Name;Label", *lines]))
    stored = [{"bytes": path.read_bytes(), "path": None} for path in pictures]
    dataset = datasets.Dataset.from_dict({"image": stored, "label": [*pictures.values()]})
    dataset = dataset.cast_column("image", datasets.Image())
    dataset.to_parquet(tmp_path / "a.parquet")
    inputs = PROCESSOR([hf.image_utils.load_image(str(path)) for path in pictures], return_tensors="pt")
    for form in tmp_path / "pictures", tmp_path / "a.csv", dataset, tmp_path / "a.parquet":
        report, found = measured(model, form, PROCESSOR, data=form)
        old, new = (each(**inputs).logits for each in (model, report.model))
        hits = [(each.argmax(1) == torch.tensor([*pictures.values()])).double().mean().item() for each in (old, new)]
        assert report.task == "image_classification" and values(found["accuracy"]) == pytest.approx(hits)
        assert found["output_error"].after == pytest.approx(((new - old).norm() / old.norm()).item(), rel=1e-3)


def test_a_limit_takes_pictures_of_every_class(pictures, tmp_path):
    model = classifier()
    model.classifier.bias.data[0] = 1e3
    assert measured(model, tmp_path / "pictures", PROCESSOR, evaluation_limit=4)[1]["accuracy"].before == 0.5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pictures/tabby_cat/z.jpg", "x", "tabby_cat/z.jpg: cannot read the picture"),
        ("pictures/train/sea_lion/z.jpg", "x", "splits with folders of their own"),
        ("pictures/z.jpg", "x", "z.jpg is in no class folder"),
        ("pictures/dog/z.jpg", "x", 'dog/z.jpg: "dog" is not a class of the model'),
        ("pictures/metadata.csv", "file_name,label\ngone.png,0", 'line 2: there is no picture "gone.png"'),
    ],
)
def test_bad_pictures_show_before_any_work(pictures, tmp_path, name, content, message):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(content)
    model = classifier()
    with pytest.raises(sf.ConfigError, match=message):
        sf.Pipeline([sf.Prune(0.5)]).run(model, evaluation=tmp_path / "pictures", tokenizer=PROCESSOR)
    assert all(parameter.all() for parameter in model.parameters() if parameter.dim() == 2)


def listener(kind, folder):
    """A model and its processor."""
    if kind == "ctc":
        (folder / "vocab.json").write_text(json.dumps({token: k for k, token in enumerate(["<pad>", "<unk>", *"|AB"])}))
        tokenizer = hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
        convolutions = {"conv_dim": [8], "conv_stride": [200], "conv_kernel": [200], "num_conv_pos_embeddings": 16}
        config = hf.Wav2Vec2Config(**tiny_models.SIZE | {"vocab_size": 5}, **convolutions, intermediate_size=48)
        return hf.Wav2Vec2ForCTC(config).eval(), hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer)
    model = tiny_models.whisper()
    model.generation_config.suppress_tokens = [0, 1]
    extractor = hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1, hop_length=800, n_fft=800)
    return model, hf.WhisperProcessor(extractor, tiny_models.tokenizer())


def heard(model, processor, samples):
    inputs = processor.feature_extractor(samples, sampling_rate=16000, return_tensors="pt")
    if model.can_generate():
        return processor.tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0], skip_special_tokens=True)
    return processor.tokenizer.decode(model(**inputs).logits[0].argmax(1)).lower()


@pytest.mark.parametrize("kind", ["whisper", "ctc"])
def test_the_word_error_rate_against_jiwer(kind, tmp_path):
    model, processor = listener(kind, tmp_path)
    (folder := tmp_path / "speech").mkdir()
    sounds = [np.random.default_rng(k).uniform(-1, 1, (3000 + 900 * k, 2)).astype(np.float32) for k in range(5)]
    samples = [soxr.resample(sound.mean(1), 8000, 16000) for sound in sounds]
    right = [heard(model, processor, each) + " plot" * (k + 1) for k, each in enumerate(samples)]
    for k, sound in enumerate(sounds):
        soundfile.write(folder / f"{k}.wav", sound, 8000, "FLOAT")
        (folder / f"{k}.txt").write_text(f"\ufeff{right[k].title()}!\r\n")
    (tmp_path / "a.tsv").write_text("\n".join(["path\tsentence", *(f"speech/{k}.wav\t{right[k]}" for k in range(5))]))
    arrays = [{"audio": {"array": s.T, "sampling_rate": 8000}, "text": t} for s, t in zip(sounds, right, strict=True)]
    for form in folder, tmp_path / "a.tsv", arrays:
        report, found = measured(model, form, processor, data=folder)
        expected = [jiwer.wer(right, [heard(m, processor, each) for each in samples]) for m in (model, report.model)]
        assert report.task == "speech_recognition" and values(found["word_error_rate"]) == pytest.approx(expected)
        assert found["word_error_rate"].loss == pytest.approx(100 * (expected[1] - expected[0])) and expected[0] < 1


def test_bad_recordings(tmp_path):
    model, processor = listener("whisper", tmp_path)
    soundfile.write(tmp_path / "long.flac", np.zeros(9000), 8000)
    with pytest.raises(sf.ConfigError, match=r"long\.flac lasts 1\.1 s, and the limit is 1 s"):
        measured(model, tmp_path, processor)
    (tmp_path / "long.flac").write_text("x")
    with pytest.raises(sf.ConfigError, match=r"long\.flac: cannot read the recording"):
        measured(model, tmp_path, processor)
    (tmp_path / "other.wav").write_text("x")
    (tmp_path / "a.trans.txt").write_text("other SOME WORDS")
    with pytest.raises(sf.ConfigError, match=r"long\.flac has no label, and other\.wav has one"):
        measured(model, tmp_path, processor)

"""Classes, entities, answers and generated texts, against scikit-learn, seqeval, TorchMetrics and sacreBLEU."""

import json
import random
import sys

import datasets
import pytest
import sacrebleu
import torch
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import accuracy_score, f1_score
from task_runs import jsonl, measured, values
from torchmetrics.functional.text import squad

import sparseframe as sf
import tiny_models

pytestmark = pytest.mark.usefixtures("untimed")

TOKENIZER = tiny_models.piece_tokenizer()
WORDS = "good bad film films plot plots cast the a is was and".split()  # noqa: SIM905
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "B-MISC"]
SENTENCES = [random.Random(k).choices(WORDS, k=3 + k % 9) for k in range(24)]
RIGHT = [random.Random(-k).choices(TAGS[:5], [4, 1, 1, 1, 1], k=len(words)) for k, words in enumerate(SENTENCES)]


def test_classes_against_scikit_learn():
    model = tiny_models.bert("ForSequenceClassification", id2label={0: "yes", 1: "maybe", 2: "no"})
    rows = {"premise": [" ".join(words) for words in SENTENCES], "hypothesis": WORDS * 2, "label": [0, 0, 1, 2] * 6}
    dataset = datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=["no", "maybe", "yes"]))
    report, found = measured(model, dataset, TOKENIZER, data=dataset)
    inputs = TOKENIZER(rows["premise"], rows["hypothesis"], padding=True, return_tensors="pt")
    old, new = (each(**inputs).logits.argmax(1) for each in (model, report.model))
    right = [2 - label for label in rows["label"]]  # by their names
    assert values(found["accuracy"]) == pytest.approx([accuracy_score(right, each) for each in (old, new)])
    assert values(found["macro_f1"]) == pytest.approx([f1_score(right, each, average="macro") for each in (old, new)])
    unlabelled = measured(model, dataset.remove_columns("label").to_pandas(), TOKENIZER, data=dataset)[1]
    assert values(unlabelled["macro_f1"]) == pytest.approx((1, f1_score(old, new, average="macro")))
    tokenized = dataset.map(lambda row: TOKENIZER(row["premise"], row["hypothesis"]))
    assert measured(model, tokenized, data=tokenized)[1]["accuracy"].before == accuracy_score(rows["label"], old)
    stream = dataset.to_iterable_dataset().map(lambda row: TOKENIZER(row["premise"], row["hypothesis"]))
    for form in stream, dataset[:]:
        assert measured(model, form, TOKENIZER)[1]["accuracy"].before == accuracy_score(rows["label"], old)


def test_a_tuple_with_a_label_is_no_pair():
    for label in "positive", 1:
        with pytest.raises(sf.ConfigError, match="label"):
            measured(tiny_models.classifier(), [("good film", label)], TOKENIZER)


def tagger():
    return tiny_models.bert("ForTokenClassification", id2label=dict(enumerate(TAGS)))


def tagged(model, ignored="MISC"):
    found = []
    for words in SENTENCES:
        inputs = TOKENIZER(words, is_split_into_words=True, return_tensors="pt")
        classes = model(**inputs).logits[0].argmax(1)
        tags = [TAGS[classes[inputs.word_to_tokens(k).start]] for k in range(len(words))]
        found.append(["O" if tag[2:] == ignored else tag for tag in tags])
    return found


def conll(line="{word}\t{tag}", before="", between="\n\n"):
    sentences = (
        "\n".join(line.format(word=word, tag=tag, k=k) for k, (word, tag) in enumerate(zip(*both, strict=True), 1))
        for both in zip(SENTENCES, RIGHT, strict=True)
    )
    return before + between.join(sentences)


def test_entities_against_seqeval(tmp_path):
    model = tagger()
    (tmp_path / "a.iob2").write_text(conll())
    report, found = measured(model, tmp_path / "a.iob2", TOKENIZER, data=tmp_path / "a.iob2")
    assert report.task == "token_classification" and "no entity of the type MISC" in str(report)
    assert values(found["entity_f1"]) == pytest.approx([entity_f1(RIGHT, tagged(m)) for m in (model, report.model)])
    report, found = measured(model, [" ".join(words) for words in SENTENCES], TOKENIZER)
    assert values(found["entity_f1"]) == pytest.approx((1, entity_f1(tagged(model, None), tagged(report.model, None))))
    assert found["entity_f1"].loss > found["agreement"].loss


def test_every_form_of_tags_reads_alike(tmp_path):
    texts = {
        "a.txt": conll("{word} NN B-NP {tag}", "-DOCSTART- -X- -X- O\n\n").replace("\n", "\r\n"),
        "a.iob2": conll("{k}\t{word}\t{tag}\t-\t-", "# sent_id = 1\n", "\n\n# text = a b\n"),
        "b.txt": conll('"{tag}";"{word}"', between="\n;\n"),
        "b.csv": "Sentence #,POS,Word,Tag\n"
        + "".join(
            f"{'' if k else f'Sentence: {n}'},NN,{word},{tags[k]}\n"
            for n, (words, tags) in enumerate(zip(SENTENCES, RIGHT, strict=True))
            for k, word in enumerate(words)
        ),
        "a.tsv": conll(before="\ufeffword\ttag\n", between="\n\t\n\n"),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    names = TAGS[4::-1]
    dataset = datasets.Dataset.from_dict({"tokens": SENTENCES, "ner_tags": RIGHT})
    dataset.to_csv(tmp_path / "a.csv")
    numbered = dataset.map(
        lambda row: {"tags": [names.index(tag) for tag in row["ner_tags"]]}, remove_columns="ner_tags"
    )
    numbered.cast_column("tags", datasets.List(datasets.ClassLabel(names=names))).to_parquet(tmp_path / "a.parquet")
    jsonl(tmp_path / "a.json", dataset.map(lambda row: {"ner_tags": list(map(TAGS.index, row["ner_tags"]))}))
    model = tagger()
    expected = entity_f1(RIGHT, tagged(model))
    for name in *texts, "a.csv", "a.parquet", "a.json":
        assert measured(model, tmp_path / name, TOKENIZER)[1]["entity_f1"].before == pytest.approx(expected), name


def test_no_word_of_a_long_sentence_is_lost():
    rows = [{"tokens": ["films"] * 50, "tags": ["B-PER"] * 50}]
    assert measured(tagger(), rows, TOKENIZER, max_length=9)[1]["entity_f1"].count == 50


def answered(model, question, context):
    inputs = TOKENIZER(question, context, return_tensors="pt")
    output = model(**inputs)
    inside = [k for k, part in enumerate(inputs.sequence_ids()) if part == 1]
    spans = [(start, end) for start in inside for end in inside if start <= end]
    start, end = max(spans, key=lambda span: output.start_logits[0, span[0]] + output.end_logits[0, span[1]])
    return context[inputs.token_to_chars(start).start : inputs.token_to_chars(end).end]


def test_answers_against_torchmetrics(tmp_path):
    model = tiny_models.bert("ForQuestionAnswering")
    rows = [
        {
            "question": words[0],
            "context": " ".join(words),
            "answers": {"text": [" ".join(words[1:]) + " cast", "Plot!"]},
        }
        for words in SENTENCES
    ]
    rows[0]["answers"]["text"].append(answered(model, rows[0]["question"], rows[0]["context"]) + ".")
    paragraphs = [
        {
            "context": r["context"],
            "qas": [{"question": r["question"], "answers": [{"text": t} for t in r["answers"]["text"]]}],
        }
        for r in rows
    ]
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    for form in tmp_path / "a.json", rows:
        report, found = measured(model, form, TOKENIZER)
        texts = [
            {"id": k, "prediction_text": answered(report.model, r["question"], r["context"])}
            for k, r in enumerate(rows)
        ]
        expected = squad(texts, [{"id": k, "answers": row["answers"]} for k, row in enumerate(rows)])
        assert report.task == "question_answering" and found["exact_match"].before > 0
        assert [100 * found[key].after for key in expected] == pytest.approx(list(map(float, expected.values())))


class Pointer(torch.nn.Module):
    """As a model's encoder: only "cast" scores above the first token."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 32)

    def forward(self, input_ids, **_):
        scores = 2.0 * (input_ids == TOKENIZER.vocab["cast"]) + (input_ids == TOKENIZER.cls_token_id)
        states = scores[..., None] + 1e-3 * self.linear(torch.ones(32))
        return tiny_models.hf.modeling_outputs.BaseModelOutput(states)


def test_an_answer_is_found_in_a_later_window_or_withheld():
    model = tiny_models.bert("ForQuestionAnswering")
    model.bert = Pointer()
    model.qa_outputs.weight.data.fill_(1)
    rows = [
        {"question": "good " * 99, "context": "film " * 70 + "cast " + "film " * 9, "answer": "cast"},
        {"question": "good", "context": "film " * 70, "answer": ""},
    ]
    found = measured(model, rows, TOKENIZER, max_length=24)[1]["exact_match"]
    assert (found.before, found.count) == (1, 2)


def test_generated_texts_against_sacrebleu():
    model = tiny_models.t5()
    model.generation_config.suppress_tokens = [0, 1]
    tokenizer = tiny_models.tokenizer()
    sources = tiny_models.texts(6)
    targets = tiny_models.texts(7)[:6]

    def written(model):
        inputs = [tokenizer(f"very {source}", return_tensors="pt")["input_ids"] for source in sources]
        return [tokenizer.decode(model.generate(x, max_new_tokens=5)[0], skip_special_tokens=True) for x in inputs]

    keys = {"task": "text_to_text", "task_options": {"prefix": "very ", "max_new_tokens": 5}}
    rows = [{"source": source, "target": target} for source, target in zip(sources, targets, strict=True)]
    report, found = measured(model, rows, tokenizer, **keys)
    expected = [sacrebleu.corpus_chrf(written(each), [targets]).score / 100 for each in (model, report.model)]
    assert values(found["chrf"]) == pytest.approx(expected) and expected[0] > 0
    unlabelled = measured(model, sources, tokenizer, **keys)[1]["chrf"]
    assert unlabelled.after == pytest.approx(sacrebleu.corpus_chrf(written(report.model), [written(model)]).score / 100)


@pytest.mark.parametrize(
    ("head", "name", "content", "message"),
    [
        ("Token", "a.conll", "good O\n" * 9 + "\nfilm B-PER O\n", "line 11 has 3 columns"),
        ("Token", "a.txt", "good O\n" * 9 + "\nfilm PER\n", 'line 11: "PER" is no tag'),
        ("Token", "a.conll", "good O\nfilm B-PERS\n", 'line 2: the model has no tag "B-PERS". Did you mean "B-PER"'),
        ("Token", "a.jsonl", '{"tokens": ["a", "film"], "tags": [0]}', "line 1 has 2 words and 1 tags"),
        ("Token", "a.jsonl", '{"tokens": ["a"], "tags": [9]}', 'line 1: the model has no tag "9"'),
        ("Question", "a.csv", "question,context\ngood,film\nbad,\n", 'line 3: its "context" is empty'),
        ("Question", "a.json", '{"data": [{"paragraphs": [{}]}]}', r'data\[0\].paragraphs\[0\] has no list "qas"'),
        ("Question", "a.json", '{"data":\n[,]}', "line 2 is not valid JSON"),
        ("Question", "a.parquet", "x", "cannot read the file"),
    ],
)
def test_bad_rows(tmp_path, head, name, content, message):
    (tmp_path / name).write_text(content)
    model = tagger() if head == "Token" else tiny_models.bert("ForQuestionAnswering")
    with pytest.raises(sf.ConfigError, match=message):
        measured(model, tmp_path / name, TOKENIZER)


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "seqeval", None)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    report = measured(tagger(), ["good film"], TOKENIZER)[0]
    assert report.task == "generic" and "pip install seqeval" in str(report)
    for rows, gate in (["good film"], {"max_loss": 1}), ([{"tokens": ["good"], "tags": ["O"]}], None):
        with pytest.raises(sf.ConfigError, match="pip install seqeval"):
            measured(tagger(), rows, TOKENIZER, gate=gate)
    with pytest.raises(sf.ConfigError, match="pip install pyarrow"):
        measured(tagger(), tmp_path / "a.parquet", TOKENIZER)

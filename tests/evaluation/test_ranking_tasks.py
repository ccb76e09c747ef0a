"""Similarity, retrieval and reranking, against sentence-transformers, SciPy and trec_eval."""

import datasets
import numpy as np
import pytest
import pytrec_eval
import torch
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer
from task_runs import jsonl, measured, values

import sparseframe as sf
import tiny_models
from sparseframe import testing
from sparseframe.evaluation.tasks.ranking import ndcg

pytestmark = pytest.mark.usefixtures("untimed")

TEXTS = list(dict.fromkeys(" ".join(text.split()[:4]) for text in tiny_models.texts(60)))[:40]
PAIRS = [{"sentence1": a, "sentence2": TEXTS[(3 * k + 1) % 40], "score": k % 7 / 2} for k, a in enumerate(TEXTS)]
JUDGED = [{"query": TEXTS[k // 5], "passage": TEXTS[10 + k], "relevance": k % 3} for k in range(30)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    torch.manual_seed(0)
    tiny_models.embedder(folder, prompts={"query": "good ", "document": "the "})
    return folder


@pytest.fixture(scope="module")
def embedder(source):
    return SentenceTransformer(str(source), device="cpu")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    torch.manual_seed(0)
    for part in tiny_models.bert("ForSequenceClassification", num_labels=1), tiny_models.piece_tokenizer():
        part.save_pretrained(folder)
    return CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())


def cosines(model):
    first, second = (model.encode([pair[key] for pair in PAIRS]) for key in ("sentence1", "sentence2"))
    return (first * second).sum(1)


def trec(relevance, scores):
    found = pytrec_eval.RelevanceEvaluator(relevance, {"ndcg_cut.10"}).evaluate(scores)
    return np.mean([each["ndcg_cut_10"] for each in found.values()])


def by_query(rows, value):
    table = {}
    for row in rows:
        table.setdefault(row["query"], {})[row["passage"]] = value(row)
    return table


def searched(model):
    queries, passages = (list(dict.fromkeys(row[key] for row in JUDGED)) for key in ("query", "passage"))
    scores = model.encode_query(queries) @ model.encode_document(passages).T
    return {query: dict(zip(passages, row.tolist(), strict=True)) for query, row in zip(queries, scores, strict=True)}


def as_relevance(scores):
    best = {query: sorted(own, key=own.get, reverse=True)[:10] for query, own in scores.items()}
    return {query: {passage: 10 - rank for rank, passage in enumerate(own)} for query, own in best.items()}


def test_similarity_with_scores_and_without(embedder):
    report, found = measured(embedder, PAIRS)
    right = [pair["score"] for pair in PAIRS]
    expected = [spearmanr(cosines(model), right).statistic for model in (embedder, report.model)]
    assert report.task == "similarity" and values(found["spearman"]) == pytest.approx(expected, abs=1e-6)
    unlabelled = measured(embedder, [(pair["sentence1"], pair["sentence2"]) for pair in PAIRS])[1]["spearman"]
    assert values(unlabelled) == pytest.approx((1, spearmanr(cosines(embedder), cosines(report.model)).statistic))
    assert unlabelled.against_dense and not found["spearman"].against_dense


def test_cosine_and_neighbours_by_brute_force(embedder):
    report, found = measured(embedder, TEXTS + TEXTS[:3])
    old, new = (model.encode(TEXTS) for model in (embedder, report.model))
    nearest = [np.argsort(-(side @ side.T) + 9 * np.eye(40))[:, :10] for side in (old, new)]
    kept = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(*nearest, strict=True)])
    assert report.task == "retrieval" and report.quality[0].metric == "ndcg_at_10"
    assert found["cosine_to_dense"].after == pytest.approx((old * new).sum(1).mean())
    assert found["neighbours_kept"].after == pytest.approx(kept) and kept < 1


def test_retrieval_uses_the_prompts_and_agrees_with_trec_eval(embedder):
    report, found = measured(embedder, JUDGED)
    relevance = by_query(JUDGED, lambda row: row["relevance"])
    expected = [trec(relevance, searched(model)) for model in (embedder, report.model)]
    assert report.task == "retrieval" and values(found["ndcg_at_10"]) == pytest.approx(expected)
    unlabelled = measured(embedder, [{"query": row["query"], "passage": row["passage"]} for row in JUDGED])[1]
    expected = trec(as_relevance(searched(embedder)), searched(report.model))
    assert values(unlabelled["ndcg_at_10"]) == pytest.approx((1, expected))


def test_every_form_of_a_search_reads_alike(embedder, tmp_path):
    rows = [row | {"relevance": int(row["relevance"] > 0)} for row in JUDGED]
    lists = [
        {
            "query": query,
            **{key: [p for p in own if own[p] == grade] for key, grade in (("positive", 1), ("negative", 0))},
        }
        for query, own in by_query(rows, lambda row: row["relevance"]).items()
    ]
    (beir := tmp_path / "beir/qrels").mkdir(parents=True)
    jsonl(beir.with_name("corpus.jsonl"), [{"_id": k, "title": "", "text": TEXTS[k]} for k in range(10, 40)])
    jsonl(beir.with_name("queries.jsonl"), [{"_id": f"q{k}", "text": TEXTS[k]} for k in range(9)])
    judgements = [f"q{k // 5}\t{10 + k}\t1" for k, row in enumerate(rows) if row["relevance"]]
    (beir / "test.tsv").write_text("\n".join(["query-id\tcorpus-id\tscore", *judgements]))
    dataset = datasets.Dataset.from_list(lists)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.to_csv(tmp_path / "a.csv")  # which writes lists as NumPy prints them
    expected = values(measured(embedder, rows)[1]["ndcg_at_10"])
    for form in jsonl(tmp_path / "a.jsonl", lists), beir.parent, dataset, tmp_path / "a.parquet", tmp_path / "a.csv":
        assert values(measured(embedder, form)[1]["ndcg_at_10"]) == pytest.approx(expected)


@pytest.mark.parametrize("rows", [PAIRS, JUDGED])
def test_a_model_by_name_is_pooled_as_its_library_does_it(source, embedder, tmp_path, rows):
    jsonl(tmp_path / "a.jsonl", rows)
    (tmp_path / "p.toml").write_text(f"""
        model.name = '{source}'
        data = {{ calibration = "a.jsonl", evaluation = "a.jsonl" }}
        steps = [{{ kind = "prune", pattern = 0.5 }}, {{ kind = "recover", steps = 10, reconstruction = 0 }}]
    """)
    report = sf.Pipeline.from_toml(tmp_path / "p.toml").run()
    assert report.quality[0].before == pytest.approx(measured(embedder, rows)[0].quality[0].before, abs=1e-6)
    assert report.steps[1].after < report.steps[1].before


def test_reranking_agrees_with_trec_eval(reranker):
    def scored(model):
        return by_query(JUDGED, lambda row: float(model.predict((row["query"], row["passage"]))))

    report, found = measured(reranker, JUDGED)
    relevance = by_query(JUDGED, lambda row: row["relevance"])
    expected = [trec(relevance, scored(model)) for model in (reranker, report.model)]
    assert report.task == "reranking" and values(found["ndcg_at_10"]) == pytest.approx(expected)
    bare, alike = measured(reranker.transformers_model, JUDGED, reranker.tokenizer)
    assert bare.task == "reranking" and values(alike["ndcg_at_10"]) == pytest.approx(expected)


def test_a_classifier_of_two_classes_reranks(reranker):
    model = tiny_models.classifier()

    def score(row):
        inputs = reranker.tokenizer(row["query"], row["passage"], return_tensors="pt")
        return model(**inputs).logits.double().softmax(1)[0, 1].item()

    expected = trec(by_query(JUDGED, lambda row: row["relevance"]), by_query(JUDGED, score))
    assert measured(model, JUDGED, reranker.tokenizer)[1]["ndcg_at_10"].before == pytest.approx(expected)


def test_labels_that_the_dense_model_gets_wrong_vouch_for_nothing(embedder):
    rows = [pair | {"score": -float(cosine)} for pair, cosine in zip(PAIRS, cosines(embedder), strict=True)]
    with pytest.raises(sf.QualityError, match="cosine_to_dense") as caught:
        measured(embedder, rows, gate={"max_loss": 1})
    assert caught.value.report.quality[0].loss < 0 and "no better than chance" in str(caught.value.report)


def test_a_text_column_is_still_read_whatever_the_others_hold(embedder):
    rows = [{"question": "good", "text": text, "label": "spam"} for text in TEXTS]
    report = measured(embedder, rows)[0]
    assert report.task == "generic" and 'row 1: "spam" is not a number' in str(report)
    with pytest.raises(sf.ConfigError, match='"spam" is not a number'):
        measured(embedder, rows, gate={"max_loss": 1})


def test_a_cross_encoder_scores_pairs(reranker):
    report, found = measured(reranker, PAIRS)
    scores = report.model.predict([(pair["sentence1"], pair["sentence2"]) for pair in PAIRS], batch_size=1)
    assert report.task == "similarity"
    assert found["spearman"].after == pytest.approx(spearmanr(scores, [p["score"] for p in PAIRS]).statistic, abs=0.01)


def test_the_dense_model_ranks_perfectly_even_with_ties(embedder):
    alike = [f"good {word}" for word in "bcdefghijklmn"]  # which are unknown to the tokenizer
    assert measured(embedder, TEXTS + alike)[1]["ndcg_at_10"].before == pytest.approx(1)


def test_equal_scores_gain_nothing_from_the_order_of_the_file():
    assert ndcg(torch.zeros(2), torch.tensor([1.0, 0])) == pytest.approx((1 + 1 / np.log2(3)) / 2)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*PAIRS[:2], PAIRS[2] | {"score": "high"}], 'line 3: "high" is not a number'),
        ([pair | {"score": -1} for pair in PAIRS], "every pair has the score -1"),
        ([*JUDGED[:2], JUDGED[0] | {"relevance": 2}], "line 3: this query and passage stand earlier too"),
        ([JUDGED[0], JUDGED[1] | {"passage": " "}], 'line 2: its "passage" is empty'),
        ([{"query": "good", "positive": "film"}], "any order would be right"),
        ([{"query": "good", "passage": ["film", "plot"], "label": [1]}], "has 1 values for 2 passages"),
    ],
)
def test_bad_rows(reranker, tmp_path, rows, message):
    with pytest.raises(sf.ConfigError, match=message):
        measured(reranker, jsonl(tmp_path / "a.jsonl", rows))


def test_they_conform(embedder, reranker, tmp_path):
    pairs = jsonl(tmp_path / "a.jsonl", [{key: pair[key] for key in ("sentence1", "sentence2")} for pair in PAIRS])
    search = jsonl(tmp_path / "b.jsonl", [{key: row[key] for key in ("query", "passage")} for row in JUDGED])
    for name, model, file in [
        ("similarity", embedder, pairs),
        ("retrieval", embedder, search),
        ("reranking", reranker, search),
    ]:
        assert testing.check_task(name, lambda model=model: model, file, tokenizer=model.tokenizer) is None

"""Other packages' own losses, with no `weight=`, on uneven batches that are padded one by one."""

import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate
from transformers.trainer_pt_utils import LabelSmoother

from accumctx import AccumulationError, AccumulationWarning, accumulate, wrap
from integrations.support import part_of_timm, plainly_trained, trained
from tests.support.oracle import assert_same, sgd
from tests.support.tables import by_name

VOCABULARY, WIDTH, CLASSES = 20, 8, 3
LENGTHS = [5, 3, 9, 4, 8, 3, 6, 10, 4, 7, 3, 5]
# Batches of 3 and 8 have as many samples as there are classes and features.
SPLITS = {"uneven": [3, 1, 6, 2], "eight": [8, 4]}
LAYERS = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**LAYERS, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE = {**LAYERS, "image_size": 4, "patch_size": 2}


@pytest.fixture(autouse=True)
def _in_float64(monkeypatch):
    """Losses, norms and routers cast to float32, which would hide a small error."""
    default = torch.get_default_dtype()
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    monkeypatch.setattr(torch, "float32", torch.float64)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(default)


def collate(rows):
    def column(key):
        values = [row[key] for row in rows]
        is_ragged = len({value.shape for value in values}) > 1
        filler = -100 if key == "labels" else 0
        return pad_sequence(values, True, filler) if is_ragged else default_collate(values)

    return {key: column(key) for key in rows[0]}


def windows(rows, sizes):
    batches = [each.tolist() for each in torch.arange(len(rows)).split(sizes)]
    return wrap(DataLoader(rows, batch_sampler=batches, collate_fn=collate), len(sizes))


def own_loss(model, batch):
    return model(**batch).loss


def assert_exact(model, rows, sizes, loss_fn=own_loss):
    found = trained(model.eval(), windows(rows, sizes), loss_fn)
    assert_same(found, plainly_trained(model, [collate(rows)], loss_fn))


def assert_refused(model, rows, advice, loss_fn=own_loss):
    with pytest.raises(AccumulationError, match=advice):
        trained(model.eval(), windows(rows, SPLITS["uneven"]), loss_fn)


# transformers


def words(length):
    return torch.randint(3, VOCABULARY, (length,))


def texts(labels):
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels(ids)}
        for ids in map(words, LENGTHS)
    ]


def images(**fields):
    return [
        {"pixel_values": torch.randn(3, 4, 4), **{key: make(n) for key, make in fields.items()}}
        for n in LENGTHS
    ]


def every_other(ids):
    return ids.masked_fill(torch.arange(len(ids)) % 2 == 0, -100)


def a_class(_):
    return torch.randint(CLASSES, ())


def some_classes(ids):
    return ids % CLASSES


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT))


def bert(head, **options):
    return head(hf.BertConfig(**TEXT, **{"num_labels": CLASSES, **options}))


def t5():
    sizes = {"d_model": WIDTH, "d_kv": 4, "d_ff": WIDTH, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def ctc(reduction):
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}
    config = hf.Wav2Vec2Config(
        **TEXT, **convolutions, num_conv_pos_embedding_groups=2, ctc_loss_reduction=reduction
    )
    rows = [{"input_values": torch.randn(50), "labels": words(n)} for n in LENGTHS]
    return hf.Wav2Vec2ForCTC(config), rows


def segformer():
    def labels(n):
        return torch.randint(CLASSES, (16,)).masked_fill(torch.arange(16) > n, 255).view(4, 4)

    one_block = {
        "num_encoder_blocks": 1,
        "depths": [1],
        "hidden_sizes": [WIDTH],
        "strides": [2],
        "sr_ratios": [1],
    }
    config = hf.SegformerConfig(**one_block, decoder_hidden_size=WIDTH, num_labels=CLASSES)
    return hf.SegformerForSemanticSegmentation(config), images(labels=labels)


MODELS = {
    "causal": lambda: (llama(), texts(torch.clone)),
    "masked": lambda: (bert(hf.BertForMaskedLM), texts(every_other)),
    "translation": lambda: (t5(), texts(lambda ids: words(12 - len(ids)))),
    "tagging": lambda: (bert(hf.BertForTokenClassification), texts(some_classes)),
    "classes": lambda: (bert(hf.BertForSequenceClassification), texts(a_class)),
    "regression": lambda: (
        bert(hf.BertForSequenceClassification, num_labels=1),
        texts(lambda _: torch.randn(())),
    ),
    "several labels": lambda: (
        bert(hf.BertForSequenceClassification),
        texts(lambda _: torch.rand(CLASSES).round()),
    ),
    "replaced tokens": lambda: (
        hf.ElectraForPreTraining(hf.ElectraConfig(**TEXT, embedding_size=WIDTH)),
        texts(lambda ids: ids % 2),
    ),
    "images": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(**IMAGE, num_labels=CLASSES)),
        images(labels=a_class),
    ),
    "ignored pixels": segformer,
    "ctc": lambda: ctc("mean"),
}


@by_name("sizes", SPLITS)
@by_name("build", MODELS)
def test_a_models_own_loss(build, sizes):
    assert_exact(*build(), sizes)


@by_name("sizes", SPLITS)
def test_the_trainers_label_smoother(sizes):
    def loss_fn(model, batch):
        outputs = model(batch["input_ids"], batch["attention_mask"])
        return LabelSmoother(0.1)(outputs, batch["labels"], shift_labels=True)

    assert_exact(llama(), texts(torch.clone), sizes, loss_fn)


def test_a_routers_loss_is_weighted_by_the_tokens_and_warned_of():
    experts = {"num_local_experts": 4, "experts_implementation": "eager"}
    config = hf.MixtralConfig(**TEXT, **experts, num_key_value_heads=2, output_router_logits=True)
    model, train = hf.MixtralForCausalLM(config), windows(texts(torch.clone), SPLITS["uneven"])

    def by_tokens(model, batches):
        counts = [(batch["labels"][:, 1:] != -100).sum() for batch in batches]
        return sum(n * own_loss(model, b) for n, b in zip(counts, batches, strict=True)) / sum(
            counts
        )

    with pytest.warns(AccumulationWarning, match="router's balance loss"):
        found = trained(model, train, own_loss)
    assert_same(found, plainly_trained(model, [list(train)], by_tokens))


def test_masked_words_and_the_next_sentence_have_two_denominators():
    rows = [{**row, "next_sentence_label": a_class(row) % 2} for row in texts(every_other)]
    assert_refused(bert(hf.BertForPreTraining), rows, "totals=")


def test_a_summed_ctc_loss_is_refused_and_trains_as_a_sum():
    model, rows = ctc("sum")
    assert_refused(model, rows, 'reduction="sum"')
    wanted, optimizer = plainly_trained(model, [collate(rows)], own_loss), sgd(model)
    for batch in (train := windows(rows, SPLITS["uneven"])):
        with accumulate(model, train) as micro:
            micro.backward(own_loss(model, batch), reduction="sum")
            micro.step(optimizer)
    assert_same(model, wanted)


def test_a_model_that_ignores_num_items_in_batch_is_refused():
    model, batches = bert(hf.BertForMaskedLM), DataLoader(texts(every_other), 3, collate_fn=collate)
    train = wrap(batches, 4, totals=lambda batch: {"targets": (batch["labels"] != -100).sum()})
    with pytest.raises(AccumulationError, match="num_items_in_batch"):
        for batch in train:
            with accumulate(model, train) as micro:
                loss = model(**batch, num_items_in_batch=micro.totals["targets"]).loss
                micro.backward(loss, reduction="sum")


def test_clip_scores_its_samples_against_each_other():
    model = hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=IMAGE))
    rows = images(input_ids=lambda _: words(4))
    assert_refused(model, rows, "forward_in_chunks", lambda m, b: m(**b, return_loss=True).loss)


# timm


@by_name("sizes", SPLITS)
@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        ("LabelSmoothingCrossEntropy", {}, "hard"),
        ("SoftTargetCrossEntropy", {}, "soft"),
        ("BinaryCrossEntropy", {}, "hard"),
        ("BinaryCrossEntropy", {"sum_classes": True}, "hard"),
        ("AsymmetricLossSingleLabel", {}, "hard"),
    ],
)
def test_timm(name, options, target, sizes):
    with part_of_timm("loss") as timm_losses:
        criterion = getattr(timm_losses, name)(**options)
    rows = [
        {"x": torch.randn(5), "hard": a_class(n), "soft": torch.randn(CLASSES).softmax(0)}
        for n in LENGTHS
    ]
    assert_exact(nn.Linear(5, CLASSES), rows, sizes, lambda m, b: criterion(m(b["x"]), b[target]))


# sentence-transformers


class Embeddings(nn.Embedding):
    def forward(self, features, **_):
        return {**features, "token_embeddings": super().forward(features["input_ids"])}


def encoder():
    layers = [Embeddings(VOCABULARY, WIDTH), modules.Pooling(WIDTH)]
    return SentenceTransformer(modules=layers, device="cpu")


def sentences(columns, label):
    return [{**{n: words(length) for n in range(columns)}, "y": label()} for length in LENGTHS]


def sentence_loss(criterion, batch):
    columns = [ids for key, ids in batch.items() if key != "y"]
    return criterion([{"input_ids": ids, "attention_mask": ids > 0} for ids in columns], batch["y"])


@by_name("sizes", SPLITS)
@by_name(
    ("criterion", "columns", "label"),
    {
        "cosine": (losses.CosineSimilarityLoss, 2, lambda: torch.rand(())),
        "contrastive": (losses.ContrastiveLoss, 2, lambda: torch.randint(2, ())),
        "triplet": (losses.TripletLoss, 3, lambda: torch.zeros(())),
        "softmax": (lambda m: losses.SoftmaxLoss(m, WIDTH, CLASSES), 2, lambda: a_class(0)),
        "mse": (losses.MSELoss, 1, lambda: torch.randn(WIDTH)),
        "margin": (losses.MarginMSELoss, 3, lambda: torch.randn(())),
        "distillation": (losses.DistillKLDivLoss, 3, lambda: torch.randn(2)),
    },
)
def test_a_sentence_loss(criterion, columns, label, sizes):
    assert_exact(criterion(encoder()), sentences(columns, label), sizes, sentence_loss)


@pytest.mark.parametrize("nested", [False, True])
def test_multiple_negatives_are_refused_unless_the_batch_is_its_window(nested):
    criterion = losses.MultipleNegativesRankingLoss(model := encoder())
    if nested:
        criterion = losses.MatryoshkaLoss(model, criterion, [WIDTH, 4])
    rows = sentences(2, lambda: torch.zeros(()))
    assert_refused(criterion, rows, "steps=1.*forward_in_chunks", sentence_loss)
    assert_exact(criterion, rows, [len(rows)], sentence_loss)

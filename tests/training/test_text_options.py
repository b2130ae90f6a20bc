"""Tests --text_normalization and --vocab_file."""

import random

import pytest
import tensorflow as tf
from tokenizers import Tokenizer

import tf_ptb
from tests.support import generate_random_unicode, make_tiny_config, train_without_export, write_text
from tf_ptb import Config, UsageError
from tf_ptb.text.normalization import LINE_PIPELINES

RAW = "  “ZOË doesn’t WANT—the bakers' 'bread', <UNK>… 12!” ❤️"
SPOKEN = "zoë doesn't want the bakers bread <unk> 12"


@pytest.fixture(scope="module")
def speech_run(corpus_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("speech")
    tf_ptb.fit(make_tiny_config(corpus_path, directory, tokenizer="auto", text_normalization="speech"), quiet=True)
    return directory


def test_speech_normalization_is_idempotent_and_leaves_single_spaces():
    normalize = LINE_PIPELINES["speech"].apply_steps
    assert normalize(f"{RAW}\r\n{RAW}\n") == f"{SPOKEN}\n{SPOKEN}\n"
    rng = random.Random(0)
    for _ in range(300):
        text = normalize(generate_random_unicode(rng) + "\n")
        assert normalize(text) == text
        assert all(line == " ".join(line.split()) for line in text.split("\n"))


def test_speech_run_normalizes_text_in_every_interface(speech_run, tmp_path):
    model = tf_ptb.load(speech_run)
    assert not any(token[0] != "<" and len(token) > 1 and token != token.lower() for token in model.vocabulary.tokens)
    (expected,) = model.score([SPOKEN])
    for loaded in (model, tf_ptb.load(model.export(tmp_path, "onnx"))):
        (score,) = loaded.score([RAW])
        assert (score.log_prob, score.bits_per_byte) == pytest.approx((expected.log_prob, expected.bits_per_byte))
        assert loaded.evaluate(RAW) == model.evaluate(SPOKEN)
        assert loaded.predict("“THE Baker, ") == model.predict("the baker ")
        assert loaded.tokenize("THE Baker, he") == model.tokenize("the baker he")
    (state,) = model.extend(model.start(), ["“Zoë DOESN"])
    (rest,) = model.score(["’t want: the bakers’ bread <unk> 12."], state, separator="")
    assert state.log_prob + rest.log_prob == pytest.approx(expected.log_prob, abs=1e-3)

    signatures = tf.saved_model.load(speech_run / "saved_model").signatures
    assert signatures["serving_default"](text=tf.constant([RAW]))["log_prob"].numpy() == pytest.approx(
        expected.log_prob, 1e-5
    )
    assert signatures["tokenize"](text=tf.constant([RAW]))["ids"][0].numpy().tolist() == model.encode(RAW)
    assert list(Tokenizer.from_file(str(tmp_path / "tokenizer.json")).compile().encode(RAW).ids) == model.encode(RAW)


@pytest.mark.parametrize("content", ["sells\r\nzebra\r\n{}\r\n\r\n", "zebra 1\nsells\t0\n{}"], ids=["list", "table"])
def test_vocab_file_fixes_tokens_and_ids_and_run_resumes_without_it(corpus_path, tmp_path, content):
    words = ["the", "a", "baker", "sailor", "paints", "counts", "doesn't", "want", "slowly", "boats", "bread", "zoë"]
    rows = [f"{word} {index}" if "\t" in content else word for index, word in enumerate(words, 2)]
    path = write_text(tmp_path / "words.txt", "\ufeff" + content.format("\n".join(rows)))
    options = {"tokenizer": "auto", "text_normalization": "speech", "vocab_file": path, "max_steps": 1}
    train_without_export(make_tiny_config(corpus_path, tmp_path / "run", **options))
    path.unlink()
    train_without_export(Config(save_path=tmp_path / "run", max_steps=2))
    model = tf_ptb.load(tmp_path / "run")
    assert model.vocabulary.tokens == ["sells", "zebra", *words, "<eos>", "<unk>"]
    assert model.encode("Zebra sells, gnu") == [1, 0, 15]


@pytest.mark.parametrize(
    ("content", "tokenizer", "message"),
    [
        ("", "auto", "is empty"),
        ("a\n\nb", "auto", "line 2, must have one token"),
        ("a 0\nb c", "auto", "line 2, must have a token and its id"),
        ("a 0\nb 7", "auto", "line 2, has the id 7"),
        ("a\nb\na", "auto", "lists 'a' 2 times"),
        ("a\nb", "subword", "needs byte tokens"),
        ("THE\nBAKER", "auto", "are not in --vocab_file"),
    ],
)
def test_invalid_vocab_file_is_rejected(corpus_path, tmp_path, content, tokenizer, message):
    path = write_text(tmp_path / "words.txt", content)
    with pytest.raises(UsageError, match=message):
        train_without_export(make_tiny_config(corpus_path, tmp_path / "run", vocab_file=path, tokenizer=tokenizer))

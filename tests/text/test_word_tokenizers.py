import random
import unicodedata

import pytest

from tf_ptb.stored_formats import LEGACY_CHARS_TOKENIZER
from tf_ptb.text.tokenizers.word_tokenizers import WORD_TOKENIZERS, detect_pretokenized_text

TOKENIZERS = WORD_TOKENIZERS | {"chars": LEGACY_CHARS_TOKENIZER}
TEXT_FRAGMENTS = [*"aZé9 .,'\"-$%<>\\\t中あ한ệǖ≠😀\u0301\u0323\u00a0\u200b\x01", "<unk>", "n't", "Mr.", "  ", "3.5"]


def tokenize_text(tokenizer_name, text):
    return [unicodedata.normalize("NFC", token) for token in TOKENIZERS[tokenizer_name].tokenize(text)]


def generate_random_texts(count=500):
    rng = random.Random(0)
    return ["".join(rng.choices(TEXT_FRAGMENTS, k=rng.randrange(12))) for _ in range(count)]


@pytest.mark.parametrize(
    ("tokenizer_name", "text", "expected_tokens"),
    [
        ("words", "a b\nc\n", "a b <eos> c <eos>"),
        ("words", "Kept, as\u00a0is @-@\r\n\rx", "Kept, as is @-@ <eos> <eos> x"),
        ("prose", "“Don’t,” said the well-known U.S. chef…", "“ Don't , ” said the well-known U.S. chef …"),
        ("prose", "It costs $1,250.50 (or 3%).", "It costs $ 1,250.50 ( or 3 % ) ."),
        ("prose", "cafe\u0301 中文, <unk>", "café 中 文 , <unk>"),
        ("prose", "我爱北京。한국어 हिन्दी", "我 爱 北 京 。 한국어 हिन्दी"),
        ("chars", " he\u0301 한が \n", "<sp> h é <sp> 한 が <eos>"),
        ("ptb", "The firm's debt wasn't up 8%.", "the firm 's debt was n't up N N"),
        (
            "ptb",
            "“Mr. Lee can’t pay $1,250.50,” AT&T Inc.'s aide said.",
            "mr. lee ca n't pay $ N at&t inc. 's aide said",
        ),
        (
            "ptb",
            "In the U.S., a 30-year bond (at 7 1/2) fell -- again!",
            "in the u.s. a 30-year bond at N N fell again",
        ),
        ("ptb", "The banks' café cannot open; 'never' at 10:30", "the banks ' cafe can not open never at N"),
        ("ptb", "She is ill. So am I. No. He said no.", "she is ill so am i no he said no"),
        ("ptb", "Mr Lee of Ill., No. 5 in the U.S", "mr. lee of ill. no. N in the u.s."),
        ("ptb", "``I don`t,'' the _long\u2011term_ ﬁrm said... ８", "i do n't the long-term firm said N"),
        ("prose", '"Don\'t," said the well\u2010known chef...', "“ Don't , ” said the well-known chef …"),
    ],
)
def test_tokenize_returns_expected_tokens(tokenizer_name, text, expected_tokens):
    assert tokenize_text(tokenizer_name, text) == expected_tokens.split()


@pytest.mark.parametrize(
    ("tokenizer_name", "text"),
    [
        ("prose", "He said, “Go (‘now’)!” It cost $5—or 3%.\n\nThe dogs’ bowls and cats’ toys 👨\u200d🔧"),
        ("prose", "他说：“我爱北京——天安门！”\n你好……"),
        ("chars", "Two  spaces, é\nand 中"),
        ("ptb", "the firm's debt wasn't up\nnext"),
    ],
)
def test_detokenize_restores_original_text(tokenizer_name, text):
    assert TOKENIZERS[tokenizer_name].detokenize(tokenize_text(tokenizer_name, text)) == text


@pytest.mark.parametrize("tokenizer_name", TOKENIZERS)
def test_tokens_have_no_whitespace_and_are_independent_of_normal_form_and_adjacent_lines(tokenizer_name):
    def tokenize_lines(texts):
        return [TOKENIZERS[tokenizer_name].tokenize(text + "\n") for text in texts]

    texts = generate_random_texts()
    expected = tokenize_lines(texts)
    for line in expected:
        assert line.index("<eos>") == len(line) - 1
        assert all(token.split() == [token] for token in line)
    for form in ("NFC", "NFD"):
        assert tokenize_lines([unicodedata.normalize(form, text) for text in texts]) == expected
    assert tokenize_lines(["\n".join(texts)]) == [sum(expected, [])]


@pytest.mark.parametrize("tokenizer_name", ["words", "prose", "chars"])
def test_tokenize_preserves_visible_characters(tokenizer_name):
    texts = generate_random_texts()
    token_rows = map(TOKENIZERS[tokenizer_name].tokenize, texts)
    for text, tokens in zip(texts, token_rows, strict=True):
        expected = "".join(unicodedata.normalize("NFD", text).replace("\x01", "").replace("\u200b", "").split())
        actual = "".join(tokens).replace("<sp>", "").replace("…", "...")
        assert actual.translate(str.maketrans("“”‘’", "\"\"''")) == expected


@pytest.mark.parametrize(
    ("sample", "expected_tokenizer"),
    [
        ("mr. <unk> sold N boats", "ptb"),
        ("Boats , like the U.S. , float . They do , mostly .", "words"),
        ("Boats, like corks, float. They do.", None),
        ("我爱北京天安门", None),
        ("john 's dog does n't bark", "words"),
        ("no marks at all", None),
        ("a e r _ < u n k > _ N _ m r . _ x", "words"),
        ("x = f(a) , b\n" + "name\n" * 2000, None),
    ],
)
def test_detect_pretokenized_text_returns_matching_tokenizer_name(sample, expected_tokenizer):
    assert detect_pretokenized_text(sample) == expected_tokenizer

import pytest
import tiny
import transformers

from nnassay import InputError
from nnassay.data import Choice, Completion, Contrast, Conversation, Item, Message, Text
from nnassay.lm import Codec, Prompting, check_items, source_of
from nnassay.lm._prompts import Prompter

CONFIG = tiny.model().config
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
).replace("\n", "{{ '\\n' }}")
SPACED = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% elif m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
TALK = Conversation(
    tuple(map(Message, ["system", "user", "assistant"], ["Be brief.", "Go?", "Yes, go."]))
)


def written(item, words=None, **settings):
    """Each answer's prompt and scored text, decoded from the tokens."""
    words = words or tiny.tokenizer()
    encoded = Prompter(Codec("m", words, CONFIG), 200, Prompting(**settings)).encode(item)
    return [(words.decode(a.prompt), words.decode(a.tokens)) for a in encoded.answers]


@pytest.mark.parametrize(
    ("item", "settings", "expected"),
    [
        (Item("go", ("went",)), {}, ("<s>go", " went")),
        (Item("go", ("went",)), {"start_token": False}, ("go", " went")),
        (Item("go", ("went",), context="Past:"), {}, ("<s>Past: go", " went")),
        (Item("go", ("went",)), {"system": "Be brief."}, ("<s>Be brief.\n\ngo", " went")),
        (Item("go", ("went",)), {"template": " {input} -> {output}\n"}, ("<s> go ->", " went")),
        (Item("go", ("went",)), {"template": "{input}={output}"}, ("<s>go=", "went")),
        (
            Item("{context}", ("a",)),
            {"template": "{context} {x} {input}"},
            ("<s>{x} {context}", " a"),
        ),
        (Item("go", ("a",), context="c"), {"template": "{input} ({context})"}, ("<s>go (c)", " a")),
        (Choice("It is ", ("here",), 0), {}, ("<s>It is", " here")),
        (Choice("It is", (" here",), 0), {}, ("<s>It is", " here")),
        (Choice("It is:\n", ("here",), 0), {}, ("<s>It is:\n", "here")),
        (Text("It is here."), {"template": "Q: {input}"}, ("<s>", "It is here.")),
        (Text("<s>It is."), {}, ("<s>", "It is.")),
        (Text("It is.", context="So."), {}, ("<s>So.", " It is.")),
        (Text(" the end"), {"start_token": False}, (" the", " end")),
        (Contrast(None, Completion("", "Bad.")), {}, ("<s>", "Bad.")),
        (TALK, {}, ("<s>System: Be brief.\nUser: Go?\nAssistant:", " Yes, go.")),
    ],
)
def test_a_plain_prompt_is_written_as_the_manual_says(item, settings, expected):
    for adds_bos in (False, True):
        assert written(item, tiny.tokenizer(adds_bos=adds_bos), **settings) == [expected]


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_chat_has_the_templates_tokens_and_no_more(adds_bos):
    words = tiny.tokenizer(adds_bos=adds_bos, chat_template=CHAT)
    (answer,) = Prompter(Codec("m", words, CONFIG), 200, Prompting()).encode(TALK).answers
    whole = words.apply_chat_template([turn._asdict() for turn in TALK.messages])["input_ids"]
    assert [*answer.prompt, *answer.tokens, 1] == whole and whole.count(0) == 1
    assert words.decode(answer.tokens) == "Yes, go."
    choice = Choice("Go?", (" (A)", "No"), 0, context="It rains.")
    prompt = "<s>[system]\nBe kind.</s>[user]\nIt rains. Go?</s>[assistant]\n"
    assert written(choice, words, system="Be kind.") == [(prompt, " (A)"), (prompt, "No")]
    trimming = tiny.tokenizer(chat_template=CHAT.replace("m.content", "m.content | trim"))
    assert written(choice, trimming, system="Be kind.") == [(prompt, "(A)"), (prompt, "No")]
    assert "[system]\nBe kind.\n\nBe brief.</s>" in written(TALK, words, system="Be kind.")[0][0]
    assert written(choice, words, chat=False)[0] == ("<s>It rains. Go?", " (A)")
    assert written(Text("It is."), words) == [("<s>", "It is.")]


def test_a_reply_gets_the_space_that_its_template_writes_and_a_refusal_is_explained():
    words = tiny.tokenizer(chat_template=SPACED)
    assert written(Item("go", ("went",)), words) == [("<s>[INST] go [/INST]", " went")]
    with pytest.raises(InputError, match=r"No system role.*--no-chat"):
        written(TALK, words)


def test_a_chat_template_that_leaves_the_question_out_is_refused():
    words = tiny.tokenizer(chat_template=CHAT.replace("m.content", "m.value"))
    with pytest.raises(InputError, match=r"leaves out.*--no-chat"):
        written(Item("go", ("went",)), words)


def test_choices_start_together_where_a_token_spans_the_prompts_end():
    found = written(Choice("go to th", ("e", "?"), 0), template="{input}{output}")
    assert found == [("<s>go to", " the"), ("<s>go to", " th?")]
    assert written(Item("go to th", ("e",)), template="{input}{output}") == [("<s>go to th", "e")]


def test_no_dummy_space_enters_an_answer_that_starts_inside_a_token():
    codec = Codec("m", tiny.tokenizer(sentencepiece=True), CONFIG)
    assert codec.text(codec.continuation(" go to th", "e end")) == "e end"
    prompter = Prompter(codec, 200, Prompting(template="{input}{output}"))
    assert codec.text(prompter.encode(Item("go to th", ("e end",))).main.tokens) == "e end"


def test_an_item_past_the_window_is_refused_by_its_line_and_one_that_fits_is_not():
    source = source_of((tiny.model(n_positions=6), tiny.tokenizer()), "model", None, None)
    fits = Choice(" the" * 3, ("the", "the the"), 0)
    check_items(source, [fits], Prompting())
    long = Choice(" the" * 3, ("the", "the the the"), 0, place="quiz.csv, line 7")
    with pytest.raises(InputError, match=r"quiz\.csv, line 7: It takes 7 tokens.* holds 6"):
        check_items(source, [fits, long], Prompting())
    with pytest.raises(InputError, match="no token to score"):
        check_items(source, [Choice("a", ("b", ""), 0)], Prompting())


@pytest.mark.parametrize("template", ["Q: A:", "{output} {input}", "{input}{output}{output}"])
def test_a_template_that_cannot_serve_is_refused(template):
    with pytest.raises(InputError, match="needs"):
        Prompting.of({"template": template})


@pytest.mark.peer
@pytest.mark.parametrize(
    "file", ["tekken_240911.json", "mistral_instruct_tokenizer_240323.model.v3"]
)
def test_mistrals_own_tokenizer_class_works(file):
    path = pytest.importorskip("mistral_common").__path__[0] + f"/data/{file}"
    words = transformers.MistralCommonBackend(path)
    codec = Codec("m", words, transformers.MistralConfig(vocab_size=len(words)))
    item = Item("The capital of France?", ("Paris",))
    plain, chat = (Prompter(codec, 99, Prompting(chat=on)).encode(item).main for on in (0, 1))
    assert [*plain.prompt, *plain.tokens] == words.encode("The capital of France? Paris")
    asked = [{"role": "user", "content": item.input}]
    assert list(chat.prompt) == words.apply_chat_template(asked)["input_ids"]
    assert codec.text(chat.tokens).strip() == "Paris" and codec.text(plain.tokens) == " Paris"

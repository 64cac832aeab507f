"""Reading replies, and writing tools into prompts. The oracle for prompts is transformers' rendering."""

import json
from types import SimpleNamespace

import jsonschema
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from mdha import InputError
from mdha.models.huggingface.tokenizer import with_response_template
from mdha.models.text import Text
from mdha.runtime.text.chat_habits import ChatHabits
from mdha.runtime.text.chat_template import render_chat
from mdha.runtime.text.conversation import Conversation
from mdha.runtime.text.replies import ForcedCallReader, TemplateReader, as_message, joined

TOOLS = [{"type": "function", "function": {"name": x, "parameters": {"type": "object"}}} for x in ("weather", "time")]
ASKED = [{"role": "user", "content": "Is it warm?"}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
WRITTEN = json.dumps(CALL["function"])


def template(call="<tool_call>\n{{ c.function | tojson }}\n</tool_call>", opening=""):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"
    )


def read(make, text):
    """Whole, and in pieces of each size, which must agree."""
    found = []
    for size in (len(text), 1, 3):
        reader = make()
        pieces = [text[at : at + size] for at in range(0, len(text), size)]
        message = as_message(
            joined(x for n, piece in enumerate(pieces, 1) for x in reader.read(piece, n == len(pieces)))
        )
        calls = [(x["function"]["name"], json.loads(x["function"]["arguments"])) for x in message.get("tool_calls", ())]
        found.append((message.get("reasoning"), message["content"], calls))
    assert found[0] == found[1] == found[2]
    return found[0]


def reply(chat, text, **options):
    conversation = Conversation.of(options.pop("messages", ASKED), TOOLS, **options)
    spec = ChatHabits(chat).response_template(conversation)
    return read(lambda: TemplateReader(spec, render_chat(chat, conversation), conversation), text)


OSLO = ("weather", {"city": "Oslo"})


@pytest.mark.parametrize(
    "text, expected",
    [
        ("<think>\nHm.\n</think>\n\nIt is  warm <b>. ", ("Hm.", "It is  warm <b>.", [])),
        (f"Wait.\n<tool_call>{WRITTEN}</tool_call>\n<tool_call>{WRITTEN}</tool_call>", (None, "Wait.", [OSLO, OSLO])),
        (f"<think>a <tool_call></think><tool_call>{WRITTEN}", ("a <tool_call>", None, [OSLO])),
        ('See <tool_call>{"name": 1</tool_call> on', (None, 'See <tool_call>{"name": 1</tool_call> on', [])),
        ('<tool_call>{"name": "Ann"}</tool_call>', (None, '<tool_call>{"name": "Ann"}</tool_call>', [])),
        ('<tool_call>{"name": "wea', (None, '<tool_call>{"name": "wea', [])),
    ],
)
def test_reasoning_and_calls_come_apart_and_a_broken_call_stays_content(text, expected):
    assert reply({"template": template()}, text) == expected


@pytest.mark.parametrize(
    "call, text",
    [
        ("[CALLS][{{ c.function | tojson }}]", f"[CALLS][{WRITTEN}]"),
        (
            '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
            WRITTEN.replace("arguments", "parameters"),
        ),
    ],
)
def test_the_form_of_a_call_is_learnt_from_the_chat_template(call, text):
    assert reply({"template": template(call)}, text) == (None, None, [OSLO])


def test_the_models_own_response_template_comes_first_and_without_one_doubt_is_an_error():
    chat = {"template": template("@{{ c.function.name }}({{ c.function.arguments.items() | list }})")}
    with pytest.raises(InputError, match="response_template"):
        reply(chat, "a")
    calls = {"open_pattern": r"@(?P<name>\w+)\(", "close": ")", "content": "kv-lines", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    chat["response_template"] = {"start_anchor": "<|assistant|>", "fields": {"content": {}, "tool_calls": calls}}
    assert reply(chat, "So. @weather(city: Oslo)") == (None, "So.", [OSLO])


def test_what_the_prompt_has_begun_is_gone_on_with():
    assert reply({"template": template(opening="<think>")}, "Hm.</think>Yes") == ("Hm.", "Yes", [])
    begun = [*ASKED, {"role": "assistant", "content": "It"}]
    assert reply({"template": template()}, " is", messages=begun, continue_final_message=True) == (None, " is", [])
    begun[1]["content"] = "a <"
    assert reply({"template": template()}, "b>", messages=begun, continue_final_message=True) == (None, "b>", [])
    assert reply({"template": template()}, f"<tool_call>{WRITTEN}", tool_choice="none")[2] == []


def test_a_forced_call_is_read_as_it_comes():
    arguments = {"a": {"b": "}} "}}
    assert read(lambda: ForcedCallReader("time"), json.dumps(arguments)) == (None, None, [("time", arguments)])
    text = json.dumps({"name": "time", "arguments": arguments})
    assert read(lambda: ForcedCallReader(""), text) == (None, None, [("time", arguments)])


def forced_schema(parameters):
    return Conversation.of(ASKED, [{"function": {"name": "f", "parameters": parameters}}], "required").call_schema


@pytest.mark.parametrize(
    "more, allowed",
    [
        ({}, False),
        ({"required": ["a"], "title": "F"}, False),
        ({"required": ["b"]}, True),
        ({"additionalProperties": True}, True),
        ({"allOf": [{"properties": {"b": {}}}]}, True),
    ],
)
def test_a_forced_call_has_an_unlisted_argument_only_if_its_schema_speaks_of_more(more, allowed):
    validator = jsonschema.Draft202012Validator(forced_schema({"properties": {"a": {}}} | more))
    assert validator.is_valid({"a": 1, "b": 2}) == allowed and (allowed or validator.is_valid({"a": 1}))


def test_arguments_that_are_no_object_cannot_be_forced():
    with pytest.raises(InputError, match="parameters of 'f' must have the type object"):
        forced_schema({"type": "string"})


HISTORY = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "9 C "}]


@pytest.mark.parametrize("options", [{"add_generation_prompt": True}, {"continue_final_message": True}])
def test_a_history_with_tools_is_written_as_transformers_writes_it(options):
    (expected,), _ = render_jinja_template([HISTORY], TOOLS, chat_template=template(), **options)
    sent = [
        ASKED[0],
        {
            "role": "assistant",
            "tool_calls": [CALL | {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}],
        },
        HISTORY[2],
    ]
    chat = {"template": template()}
    assert render_chat(chat, ChatHabits(chat).shown(Conversation.of(sent, TOOLS, **options))) == expected


def test_a_template_that_knows_no_tools_loses_none_of_them():
    chat = {"template": "{% for m in messages if m.role != 'tool' %}{{ m.role }}: {{ m.content }}\n{% endfor %}"}
    text = render_chat(chat, ChatHabits(chat).shown(Conversation.of(HISTORY, TOOLS)))
    assert all(x in text for x in ('"time"', WRITTEN, "9 C"))
    assert reply(chat, f"<tool_call>{WRITTEN}</tool_call>")[2] == [OSLO]
    first, _, results = ChatHabits(chat).shown(Conversation.of([*HISTORY, HISTORY[2]], TOOLS[1:], "required")).messages
    assert '"time"' in first["content"] and results["content"].count("9 C") == 2


def test_transformers_template_for_a_family_is_taken_only_if_it_reads_the_chat_templates_calls():
    xml = "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    xml += "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
    family = SimpleNamespace(model_type="qwen3_moe")
    assert not with_response_template(Text(template=template("@tool")), family).chat_extras
    chat = with_response_template(
        Text(template=template(xml).replace("<|{{ m.role }}|>", "<|im_start|>{{ m.role }}\n")), family
    ).chat
    chat["template"] = chat["template"].replace("<|assistant|>", "<|im_start|>assistant\n")
    assert reply(chat, "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>")[2] == [
        OSLO
    ]


@pytest.mark.parametrize(
    "given, message",
    [
        ({"messages": "Hello"}, "must be a list"),
        ({"messages": [{"role": "<|end|>", "content": "a"}]}, "with a role"),
        ({"messages": [{"role": "user"}]}, "must have a content"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}]},
            "JSON object",
        ),
        ({"tools": [print]}, r"tools\[0\]"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice must be"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    ],
)
def test_a_wrong_conversation_is_named(given, message):
    with pytest.raises(InputError, match=message):
        render_chat({"template": template()}, Conversation.of(**{"messages": ASKED} | given))

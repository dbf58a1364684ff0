"""Requests are fitted to what a template takes, and no further."""

import pytest

from inference_patches.hosts.vllm.api.requests.conversation import EFFORTS, probe
from inference_patches.synthetic import tokenizer

EACH = "{% for m in messages %}RULE{{ m.role }}: {{ m.content }}{% endfor %}"
ANYTHING = EACH.replace("RULE", "")
NO_DEVELOPER = EACH.replace("RULE", "{{ raise_exception('') if m.role == 'developer' }}")
DROPS_LATER = (
    "{% for m in messages %}{{ m.content if loop.first or m.role != 'system' }}{% endfor %}"
)
QWENS = tokenizer.CHAT_TEMPLATE.read_text()
ROLES = ["developer", "system", "user", "assistant", "system", "developer", "user"]
MESSAGES = [{"role": role, "content": str(at)} for at, role in enumerate(ROLES)]


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        (ANYTHING, ROLES),
        ("{{ raise_exception('It wants something else.') }}", ROLES),
        (NO_DEVELOPER, [role.replace("developer", "system") for role in ROLES]),
        (DROPS_LATER, ["system", "user", "assistant", "user", "developer", "user"]),
        (QWENS, ["system", "user", "assistant", "user", "user", "user"]),
    ],
)
def test_roles_change_only_where_the_template_refuses_or_drops_them(template, roles):
    fitted = probe(template).fit_messages(MESSAGES)
    assert [message["role"] for message in fitted] == roles
    assert "".join(message["content"] for message in fitted).replace("\n", "") == "0123456"


def test_opening_instructions_join_in_any_form_of_content():
    parts = [{"type": "input_text", "text": "b"}, {"type": "text", "text": "c"}]
    opening = [{"role": "system", "content": content} for content in ("a", None, iter(parts))]
    assert probe(QWENS).fit_messages(opening)[:1] == [{"role": "system", "content": "a\n\nb\nc"}]


@pytest.mark.parametrize("effort", EFFORTS[1:])
def test_an_effort_that_the_template_takes_stays(effort):
    assert probe(ANYTHING).fit_effort({"reasoning_effort": effort}) == {"reasoning_effort": effort}


def test_the_clients_own_switch_wins_over_the_effort_none():
    asked = {"reasoning_effort": "none", "enable_thinking": True}
    assert probe(QWENS).fit_effort(asked) == {"reasoning_effort": "low", "enable_thinking": True}

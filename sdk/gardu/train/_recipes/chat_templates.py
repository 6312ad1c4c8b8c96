"""Gardu's own chat templates, which write every field that a conversation may have."""

_TOOLS = "{% for tool in tools or [] %}<tool>{{ tool.function | tojson }}</tool>\n{% endfor %}"
_BODY = (
    "{% for key in ['name', 'tool_call_id'] if turn[key] %}[{{ turn[key] }}] {% endfor %}"
    "{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}"
    "{{ turn.content or '' }}"
    "{% for call in turn.tool_calls or [] %}<tool_call>"
    "{% if call.id %}[{{ call.id }}] {% endif %}{{ call.function | tojson }}</tool_call>"
    "{% endfor %}"
)

# For a base model. It is exported with the result, so that serving uses the same format.
PLAIN = (
    "{{ bos_token or '' }}"
    + _TOOLS
    + "{% for turn in messages %}{{ turn.role | capitalize }}:\n"
    + _BODY
    + "{{ (eos_token or '') if turn.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    + "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
DEBUG = (
    _TOOLS
    + "{% for turn in messages %}{{ turn.role }}: "
    + _BODY
    + "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)

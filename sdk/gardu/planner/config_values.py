"""The values of a `config.json`, checked as they are read."""

from typing import Any

from gardu.errors import FieldError
from gardu.messages import Message


class Config(dict[str, Any]):
    """Where several keys are given, they are one value's names in different families."""

    def flag(self, key: str) -> bool:
        return str(self.get(key)).lower() == "true"

    def number(self, *keys: str) -> int:
        """0 if it is absent."""
        for key in keys:
            if self.get(key) not in (None, "auto"):
                return _whole(key, self[key])
        return 0

    def required(self, *keys: str) -> int:
        if not (number := self.number(*keys)):
            raise FieldError("", Message("planner.config_lacks_key", key=keys[0]))
        return number

    def numbers(self, key: str) -> list[int]:
        given = self.get(key) or []
        if not isinstance(given, list | tuple):
            raise FieldError(key, Message("planner.not_a_list"))
        return [_whole(key, value) for value in given]

    def for_each_layer(self, key: str) -> list[Any]:
        given = self[key]
        if not isinstance(given, list | tuple | str) or len(given) != self.layers:
            raise FieldError(key, Message("planner.one_for_each_layer", layers=self.layers))
        return list(given)

    @property
    def layers(self) -> int:
        return self.required("num_hidden_layers", "n_layer", "n_layers", "num_layers")

    @property
    def hidden(self) -> int:
        return self.required("hidden_size", "n_embd", "d_model", "n_embed")

    @property
    def heads(self) -> int:
        return self.required("num_attention_heads", "n_head", "n_heads", "num_heads")

    @property
    def kv_heads(self) -> int:
        if self.flag("multi_query") and not self.flag("new_decoder_architecture"):
            return 1
        return self.number("num_key_value_heads", "num_kv_heads") or self.heads

    @property
    def head_width(self) -> int:
        return self.number("v_head_dim", "head_dim") or max(1, self.hidden // self.heads)


def _whole(key: str, value: object) -> int:
    text = str(value).removesuffix(".0")
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise FieldError(key, Message("planner.not_whole"))
    return int(text)

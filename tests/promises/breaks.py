"""What in a newer JSON schema or OpenAPI document would break a program written for the older."""

_LOWER = "minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"
_UPPER = "maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"


def of_documents(old, new):
    comparer = Comparer(old, new)
    for path, methods in old["paths"].items():
        for method, before in methods.items():
            where = f"{method.upper()} {path}"
            if (after := new["paths"].get(path, {}).get(method)) is None:
                yield f"{where}: is gone"
                continue
            if after["operationId"] != before["operationId"]:
                yield f"{where}: has another operationId"
            if after.get("security") and not before.get("security"):
                yield f"{where}: now needs a key"
            yield from comparer.compare(_request(before), _request(after), where, is_sent=True)
            yield from comparer.compare(_answers(before), _answers(after), where, is_sent=False)


def _request(operation):
    parts = {f"{p['in']} {p['name']}": p for p in operation.get("parameters", ())}
    if body := operation.get("requestBody"):
        parts |= {kind: body | content for kind, content in body["content"].items()}
    return {
        "properties": {name: part["schema"] for name, part in parts.items()},
        "required": [name for name, part in parts.items() if part.get("required")],
    }


def _answers(operation):
    return {
        "properties": {
            f"{status} {kind}": content.get("schema", {})
            for status, answer in operation["responses"].items()
            for kind, content in answer.get("content", {"empty": {}}).items()
        }
    }


class Comparer:
    """What a program sends must still be taken, and what it receives must still be there."""

    def __init__(self, old_root, new_root):
        self._old_root, self._new_root = old_root, new_root

    def compare(self, old, new, where, *, is_sent):
        olds, news = _choices(old, self._old_root), _choices(new, self._new_root)
        for one in olds if is_sent else news:
            tries = [
                list(self._of_pair(*(one, other) if is_sent else (other, one), where, is_sent))
                for other in (news if is_sent else olds)
                if _holds(other.get("type"), one.get("type"))
            ]
            yield from min(tries, key=len, default=[f"{where}: has changed its type"])

    def _of_pair(self, old, new, where, is_sent):
        old_required, new_required = ({*schema.get("required", ())} for schema in (old, new))
        for name in new_required - old_required if is_sent else old_required - new_required:
            yield f"{where}.{name}: is now {'required' if is_sent else 'optional or gone'}"
        for name, field in old.get("properties", {}).items():
            if (now := new.get("properties", {}).get(name)) is None:
                yield f"{where}.{name}: is gone"
                continue
            if is_sent and "default" in field and field["default"] != now.get("default"):
                yield f"{where}.{name}: has another default"
            yield from self.compare(field, now, f"{where}.{name}", is_sent=is_sent)
        for part in ("items", "additionalProperties"):
            if isinstance(old.get(part), dict) and isinstance(new.get(part), dict):
                yield from self.compare(old[part], new[part], f"{where}[]", is_sent=is_sent)
        narrow, wide = map(_values, (old, new) if is_sent else (new, old))
        if wide is not None and (narrow is None or narrow - wide):
            yield f"{where}: has {'lost' if is_sent else 'gained'} a value"
        for bound in (*_LOWER, *_UPPER) if is_sent else ():
            sign = 1 if bound in _LOWER else -1
            if bound in new and (bound not in old or sign * new[bound] > sign * old[bound]):
                yield f"{where}: has a tighter {bound}"
        if is_sent and new.get("pattern") not in (None, old.get("pattern")):
            yield f"{where}: has another pattern"


def _choices(schema, root):
    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        return _choices(target, root)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        bounds = {name: schema[name] for name in (*_LOWER, *_UPPER) if name in schema}
        return [found | bounds for choice in choices for found in _choices(choice, root)]
    return [schema]


def _holds(wide_type, narrow_type):
    return wide_type in (None, narrow_type) or (wide_type, narrow_type) == ("number", "integer")


def _values(schema):
    return {schema["const"]} if "const" in schema else schema.get("enum") and {*schema["enum"]}

"""Parse YAML so that names stay as they were typed, and a small file cannot stand for a huge one."""

import re
from typing import Any

import yaml

from grlora.config.core import NAME_KEYS, NAME_LIST_KEYS
from grlora.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 20
# Of a document with its aliases written out. A value counts its characters, and a few more for being one.
MAX_EXPANDED, VALUE_OVERHEAD = 4 * MAX_BYTES, 16
TEXT = "tag:yaml.org,2002:str"


class _Walk:
    """Checks a document's nodes, and marks as text the scalars that YAML 1.1 would rewrite."""

    def __init__(self) -> None:
        self.size = 0

    def visit(self, node: yaml.Node, key: str, depth: int = 0, lists: int = 0) -> None:
        """`key` is the dotted path to the node, and `lists` the number of lists that it lies in since then."""
        self.size += VALUE_OVERHEAD + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self.size > MAX_EXPANDED or depth > MAX_DEPTH:
            raise InputError(
                f"with its aliases written out, it is past the limit of 4 MiB and {MAX_DEPTH} levels. Shorten it."
            )
        if isinstance(node, yaml.MappingNode):
            self._visit_mapping(node, key, depth)
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self.visit(item, key, depth + 1, lists + 1)
        elif self._is_text(node, key, lists):
            node.tag = TEXT

    def _visit_mapping(self, node: yaml.MappingNode, key: str, depth: int) -> None:
        """PyYAML would take repeated and empty keys silently."""
        seen = set()
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"line {name.start_mark.line + 1}: a key must be plain text.")
            where = f"line {name.start_mark.line + 1}: {name.value[:80]!r}"
            if name.value in seen:
                raise InputError(f"{where} is given twice. Keep one.")
            if value.tag.endswith(":null") and value.value == "":
                raise InputError(f"{where} has no value. Give it one (null means none), or remove it.")
            seen.add(name.value)
            self.size += len(name.value)
            is_merge = name.tag.endswith(":merge")
            name.tag = name.tag if is_merge else TEXT
            self.visit(value, key if is_merge else f"{key}.{name.value}"[-100:], depth + 1)

    @staticmethod
    def _is_text(node: yaml.Node, key: str, lists: int) -> bool:
        setting = ".".join(key.split(".")[-2:])
        if setting in NAME_KEYS or setting in NAME_LIST_KEYS or key in (".name", ".question"):
            # Inside these lists of names, even null is a name. Elsewhere it is a value that a study can try.
            return not node.tag.endswith(":null") or lists >= NAME_LIST_KEYS.get(setting, MAX_DEPTH)
        # YAML 1.1 reads 010 as 8, and 1:30 as 90. As text, the schema reads the first as 10 and refuses the second.
        is_odd_number = node.tag.endswith((":int", ":float")) and re.fullmatch(r"[-+]?0\d+|.*:.*", node.value)
        return bool(is_odd_number) or node.tag.endswith(":timestamp")


def parse_yaml(content: bytes | str, origin: str, key: str = "") -> Any:
    """The values in `content`. `origin` names it in messages, and `key` is the setting that it is the value of."""
    try:
        loader = yaml.SafeLoader(content)
        if (node := loader.get_single_node()) is None:
            return None
        _Walk().visit(node, key)
        return loader.construct_document(node)
    except RecursionError:
        raise InputError(f"{origin} is nested past the limit of {MAX_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    # A tag that does not suit its value, as in `!!bool 7`, fails in the conversion itself.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        raise InputError(f"{origin}: {' '.join(str(error).split())}") from None

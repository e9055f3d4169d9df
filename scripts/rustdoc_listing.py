"""Turn rustdoc's JSON for a crate into one line for each public item.

Lines hold what a caller can depend on, and leave out the rest: the names of arguments, and private modules.
An addition that breaks callers also changes a line, since an exhaustive enum or struct names all its members
in its own line, and a trait all its required items.
"""

from collections.abc import Iterable, Iterator
from typing import Any

Json = Any

# The compiler implements these by itself, and stable Rust cannot name them.
INTERNAL_TRAITS = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}
# Several modules of the standard library use these names.
SHARED_NAMES = {"Error", "ErrorKind", "Iter", "IntoIter", "Result", "Write"}


def tagged(value: Json) -> tuple[str, Json]:
    """Return the variant and the content of one of rustdoc's enums."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def joined(parts: Iterable[str], before: str = "", after: str = "", between: str = ", ") -> str:
    """Join the parts and wrap them, or return nothing if there are none."""
    text = between.join(parts)
    return text and before + text + after


def exports(crate: Json, module: Json, path: str) -> Iterator[tuple[str, Json]]:
    """Yield each public path below a module, with its item. For another crate's item, that is the `use`."""
    for member in module["inner"]["module"]["items"]:
        item = crate["index"][str(member)]
        name = item["name"]
        if use := item["inner"].get("use"):
            if str(use["id"]) not in crate["index"] and str(use["id"]) not in crate["paths"]:
                raise SystemExit(f"{path} exports {use['source']}, which is hidden: hide the export too")
            item = crate["index"].get(str(use["id"]), item)
            if use["is_glob"] and "module" in item["inner"]:
                yield from exports(crate, item, path)
                continue
            name = "*" if use["is_glob"] else use["name"]
        yield f"{path}::{name}", item
        if "module" in item["inner"]:
            yield from exports(crate, item, f"{path}::{name}")


def all_exports(crate: Json) -> list[tuple[str, Json]]:
    """The exports of a whole crate, with the shortest paths last."""
    root = crate["index"][str(crate["root"])]
    return sorted(exports(crate, root, root["name"]), key=lambda e: (e[0].count(":"), e[0]), reverse=True)


def public_names(crate: Json) -> dict[tuple[str, ...], str]:
    """Map the place where each item is defined to its shortest public path."""
    places = ((crate["paths"].get(str(item["id"])), path) for path, item in all_exports(crate))
    return {tuple(place["path"]): path for place, path in places if place}


class Listing:
    """The lines of one crate. Each starts with a path, so that sorting keeps a type's lines together."""

    def __init__(self, crate: Json, names: dict[tuple[str, ...], str]) -> None:
        self.crate, self.names = crate, names
        self.prefix = crate["index"][str(crate["root"])]["name"] + "::"

    def lines(self) -> Iterator[str]:
        for path, item in all_exports(self.crate):
            yield from self.item(path.removeprefix(self.prefix), item)
        for item in self.crate["index"].values():
            if item["crate_id"] == 0 and "impl" in item["inner"]:
                # Only a type with no public path, such as a hidden one, is named with its crate.
                lines = self.implementation(item["inner"]["impl"])
                yield from (line for line in lines if not line.startswith(self.prefix))

    def members(self, ids: list[int | None]) -> list[Json]:
        return [self.crate["index"][str(member)] for member in ids if member is not None]

    def item(self, path: str, item: Json, note: str = "") -> Iterator[str]:
        kind, inner = tagged(item["inner"])
        members: list[Json] = []
        match kind:
            case "module":
                text = "mod"
            case "use":
                text = f"use {self.name(inner['id'])}"
            case "function":
                header = inner["header"]
                text = "".join(f"{word} " for word in ("const", "async", "unsafe") if header[f"is_{word}"])
                text += f"fn{self.parameters(inner['generics'])}{self.signature(inner['sig'])}"
                text += self.conditions(inner["generics"])
            case "constant" | "assoc_const":
                text = f"const {self.type(inner['type'])}"
            case "static":
                text = f"static {'mut ' * inner['is_mutable']}{self.type(inner['type'])}"
            case "type_alias" | "assoc_type":
                text = f"type{self.generics(inner['generics'])}{self.bounds(inner.get('bounds', []), ': ')}"
                text += f" = {self.type(inner['type'])}" if inner["type"] else ""
            case "struct_field":
                text = f"field {self.type(inner)}"
            case "struct" | "variant":
                shape, members = self.fields(item, inner["kind"])
                text = kind + (self.generics(inner["generics"]) if kind == "struct" else "") + shape
                text += f" = {inner['discriminant']['value']}" if inner.get("discriminant") else ""
            case "enum":
                members = self.members(inner["variants"])
                # In their order, which `as` and a derived `Ord` show.
                shape = self.shape(item, members, inner["has_stripped_variants"])
                text = f"enum{self.generics(inner['generics'])} {{ {shape} }}"
            case "trait":
                members = self.members(inner["items"])
                required = sorted(member["name"] for member in members if is_required(member))
                text = f"{'unsafe ' * inner['is_unsafe']}{'dyn ' * inner['is_dyn_compatible']}trait"
                text += self.generics(inner["generics"]) + self.bounds(inner["bounds"], ": ")
                text += joined(required, " requires ")
            case _:
                raise NotImplementedError(f"{path} is a {kind}, which cannot be listed yet")
        yield f"{path}: {attributes(item)}{text}{note}"
        for member in members:
            yield from self.item(f"{path}::{member['name']}", member)

    def shape(self, item: Json, members: list[Json], some_are_private: bool) -> str:
        """The members' names if a caller may rely on there being no others."""
        is_open = some_are_private or "non_exhaustive" in attributes(item)
        return ".." if is_open else ", ".join(member["name"] for member in members)

    def fields(self, item: Json, layout: Json) -> tuple[str, list[Json]]:
        match tagged(layout):
            case "tuple", ids:
                members = self.members(ids)
                return f"({self.shape(item, members, None in ids)})", members
            case _, {"fields": ids, "has_stripped_fields": some_are_private}:
                members = sorted(self.members(ids), key=lambda member: str(member["name"]))
                return f" {{ {self.shape(item, members, some_are_private)} }}", members
        return "", []

    def implementation(self, block: Json) -> Iterator[str]:
        if block["blanket_impl"] or block["is_negative"]:
            return
        owner, generics = self.type(block["for"]), self.generics(block["generics"])
        members = self.members(block["items"])
        if not block["trait"]:
            note = f" in impl{generics}" if ":" in generics else ""
            for member in members:
                yield from self.item(f"{owner}::{member['name']}", member, note)
        elif (trait := self.path(block["trait"])) not in INTERNAL_TRAITS:
            # The methods' signatures follow from the trait and the associated types.
            chosen = ((member["name"], member["inner"].get("assoc_type")) for member in members)
            types = sorted(f"{name} = {self.type(inner['type'])}" for name, inner in chosen if inner)
            header = f"impl{self.parameters(block['generics'])} {trait}{self.conditions(block['generics'])}"
            yield f"{owner}: {header}{joined(types, ' { ', ' }')}"

    def name(self, item_id: int) -> str:
        """A name that stays when an item moves between private modules, ours or another crate's."""
        place = tuple(self.crate["paths"][str(item_id)]["path"])
        if place in self.names:
            return self.names[place].removeprefix(self.prefix)
        if place[0] not in ("alloc", "core", "std"):
            return "::".join([place[0], *place[1:][-1:]])
        return f"std::{place[1]}::{place[-1]}" if place[-1] in SHARED_NAMES else str(place[-1])

    def path(self, path: Json) -> str:
        return self.name(path["id"]) + self.arguments(path["args"])

    def arguments(self, arguments: Json) -> str:
        if not arguments:
            return ""
        kind, inner = tagged(arguments)
        if kind == "parenthesized":
            return self.call(inner["inputs"], inner["output"])
        parts = [self.term(argument) for argument in inner["args"]]
        for constraint in inner["constraints"]:
            how, what = tagged(constraint["binding"])
            parts.append(
                constraint["name"]
                + (f" = {self.term(what)}" if how == "equality" else self.bounds(what, ": "))
            )
        return joined(parts, "<", ">")

    def term(self, term: Json) -> str:
        kind, inner = tagged(term)
        return self.type(inner) if kind == "type" else str(inner if kind == "lifetime" else inner["expr"])

    def call(self, inputs: list[Json], output: Json) -> str:
        return f"({', '.join(map(self.type, inputs))})" + (f" -> {self.type(output)}" if output else "")

    def signature(self, signature: Json) -> str:
        text = self.call([kind for _, kind in signature["inputs"]], signature["output"])
        is_method = any(name == "self" for name, _ in signature["inputs"])
        return text.replace("Self", "self", 1) if is_method else text

    def type(self, type_: Json) -> str:
        kind, inner = tagged(type_)
        match kind:
            case "generic" | "primitive":
                return str(inner)
            case "resolved_path":
                return self.path(inner)
            case "borrowed_ref":
                lifetime = f"{inner['lifetime']} " if inner["lifetime"] else ""
                return f"&{lifetime}{'mut ' * inner['is_mutable']}{self.type(inner['type'])}"
            case "raw_pointer":
                return f"*{'mut' if inner['is_mutable'] else 'const'} {self.type(inner['type'])}"
            case "tuple":
                return f"({', '.join(map(self.type, inner))}{',' * (len(inner) == 1)})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "impl_trait":
                return self.bounds(inner, "impl ")
            case "dyn_trait":
                traits = [self.path(bound["trait"]) for bound in inner["traits"]]
                return joined(filter(None, [*traits, inner["lifetime"]]), "dyn ", between=" + ")
            case "function_pointer":
                return f"{'unsafe ' * inner['header']['is_unsafe']}fn{self.signature(inner['sig'])}"
            case "qualified_path":
                return f"{self.type(inner['self_type'])}::{inner['name']}{self.arguments(inner['args'])}"
        raise NotImplementedError(f"a type of the kind {kind} cannot be listed yet")

    def bound(self, bound: Json) -> str:
        kind, inner = tagged(bound)
        if kind == "trait_bound":
            return ("?" if inner["modifier"] == "maybe" else "") + self.path(inner["trait"])
        return f"use<{', '.join(tagged(name)[1] for name in inner)}>" if kind == "use" else str(inner)

    def bounds(self, bounds: list[Json], before: str) -> str:
        return joined(sorted(map(self.bound, bounds)), before, between=" + ")

    def parameters(self, generics: Json) -> str:
        parts = []
        for parameter in generics["params"]:
            name, (kind, inner) = parameter["name"], tagged(parameter["kind"])
            if kind == "lifetime":
                parts.append(name + joined(inner["outlives"], ": ", between=" + "))
            elif kind == "const":
                default = f" = {inner['default']}" if inner["default"] else ""
                parts.append(f"const {name}: {self.type(inner['type'])}{default}")
            elif not inner["is_synthetic"]:
                default = f" = {self.type(inner['default'])}" if inner["default"] else ""
                parts.append(name + self.bounds(inner["bounds"], ": ") + default)
        return joined(parts, "<", ">")

    def conditions(self, generics: Json) -> str:
        parts = []
        for kind, inner in map(tagged, generics["where_predicates"]):
            if kind == "bound_predicate":
                parts.append(self.type(inner["type"]) + self.bounds(inner["bounds"], ": "))
            else:
                parts.append(inner["lifetime"] + joined(inner["outlives"], ": ", between=" + "))
        return joined(sorted(parts), " where ")

    def generics(self, generics: Json) -> str:
        return self.parameters(generics) + self.conditions(generics)


def is_required(member: Json) -> bool:
    """Whether each implementation of a trait must give this item."""
    kind, inner = tagged(member["inner"])
    return not inner[{"function": "has_body", "assoc_const": "value", "assoc_type": "type"}[kind]]


def attributes(item: Json) -> str:
    """Those of an item's attributes that callers can depend on."""
    found = dict(map(tagged, item["attrs"]))
    text = "#[non_exhaustive] " * ("non_exhaustive" in found)
    if layout := found.get("repr"):
        text += f"#[repr({layout['int'] or layout['kind']})] "
    return text

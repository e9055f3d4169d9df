"""Make the files of a release that neither cargo nor maturin makes."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMPLETIONS = {
    "bash": "weightpack.bash",
    "elvish": "weightpack.elv",
    "fish": "weightpack.fish",
    "powershell": "_weightpack.ps1",
    "zsh": "_weightpack",
}


def output(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def third_party_licences(package: str, target: str) -> str:
    """Return the licences of the crates that are compiled into a package, with each text once."""
    tree = [
        "tree",
        "--locked",
        "-p",
        package,
        "--target",
        target,
        "-e",
        "normal,no-proc-macro",
        "--prefix=none",
    ]
    linked = {tuple(line.split()[:2]) for line in output("cargo", *tree).splitlines()}
    metadata = output("cargo", "metadata", "--locked", "--format-version=1", "--filter-platform", target)
    summary = ["weightpack includes these crates, under these licences.\n"]
    users: dict[str, list[str]] = {}
    for crate in json.loads(metadata)["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked:
            name = f"{crate['name']} {crate['version']}"
            summary.append(f"{name}: {crate['license']}")
            for path in sorted(Path(crate["manifest_path"]).parent.rglob("*")):
                if path.is_file() and re.match(
                    "licen[cs]e|copying|copyright|notice", path.name, re.IGNORECASE
                ):
                    users.setdefault(path.read_text("utf-8", "replace").strip(), []).append(name)
    texts = (f"\n==== {', '.join(dict.fromkeys(names))}\n\n{text}" for text, names in users.items())
    return "\n".join([*summary, *texts, ""])


def archive(program: Path, target: str, out: Path) -> str:
    """Pack the command with its licences, manual and completions, and return the archive's path."""
    version = tomllib.loads((ROOT / "Cargo.toml").read_text("utf-8"))["workspace"]["package"]["version"]
    name = f"weightpack-{version}-{target}"
    with tempfile.TemporaryDirectory() as staging:
        folder = Path(staging, name)
        shutil.copytree(ROOT / "docs", folder / "docs")
        shutil.copy(program, folder)
        for file in "CHANGELOG.md", "LICENSE-APACHE", "LICENSE-MIT", "README.md":
            shutil.copy(ROOT / file, folder)
        (folder / "LICENSE-THIRD-PARTY").write_bytes(third_party_licences("weightpack-cli", target).encode())
        (folder / "completions").mkdir()
        for shell, file in COMPLETIONS.items():
            (folder / "completions" / file).write_bytes(output(program, "completions", shell).encode())
        return shutil.make_archive(str(out / name), "zip" if "windows" in target else "gztar", staging, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    licences = commands.add_parser("licences", help="print LICENSE-THIRD-PARTY for a wheel")
    licences.add_argument("target")
    packing = commands.add_parser("archive", help="pack a built command, which must run on this machine")
    packing.add_argument("target")
    packing.add_argument("program", type=Path)
    packing.add_argument("out", type=Path, help="the folder to write to")
    args = parser.parse_args()
    if args.command == "licences":
        sys.stdout.buffer.write(third_party_licences("weightpack-python", args.target).encode())
    else:
        print(archive(args.program.resolve(), args.target, args.out.resolve()))


if __name__ == "__main__":
    main()

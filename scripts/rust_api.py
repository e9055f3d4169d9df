"""Check the public interface of each published crate against its listing in api/, or rewrite the listings.

It also fails on rustdoc's warnings, such as a broken link. A listing does not show what rustdoc cannot see:
the values of constants, and whether the future of an `async fn` is `Send`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rustdoc_listing import Json, Listing, public_names

ROOT = Path(__file__).resolve().parent.parent
# The same command as in scripts/test, so that after it nothing is compiled. `cargo doc` would resolve
# features without the tests' dependencies, and check half of the tree again.
CLIPPY = "clippy --quiet --locked --workspace --all-targets --all-features"


def output(*command: str, **environment: str) -> str:
    """Run a command and return what it prints, or exit if it fails."""
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        sys.exit(f"`{' '.join(command[:3])} ...` failed")
    return done.stdout


def checked_libraries() -> dict[str, Path]:
    """Map the ID of each package to the file that rustc needs to compile against it."""
    libraries = {}
    for line in output(
        "cargo", *CLIPPY.split(), "--message-format=json", "--", "-D", "warnings"
    ).splitlines():
        message = json.loads(line)
        if message["reason"] == "compiler-artifact" and not message["profile"]["test"]:
            kind, files = message["target"]["kind"], message["filenames"]
            # A library with two files is the copy that was built for a macro or a build script.
            if "proc-macro" in kind or ("lib" in kind and len(files) == 1):
                libraries[message["package_id"]] = Path(files[0])
    return libraries


def document(package: Json, dependencies: list[Json], libraries: dict[str, Path]) -> Json:
    """Return rustdoc's description of a package's library, with all its features."""
    target = next(target for target in package["targets"] if "lib" in target["kind"])
    flags = [f"--crate-name={target['name']}", f"--edition={target['edition']}", "-Dwarnings"]
    flags += [f'--cfg=feature="{feature}"' for feature in package["features"]]
    flags += [f"-Ldependency={folder}" for folder in {library.parent for library in libraries.values()}]
    for dependency in dependencies:
        if any(use["kind"] is None for use in dependency["dep_kinds"]):
            flags.append(f"--extern={dependency['name']}={libraries[dependency['pkg']]}")
    with tempfile.TemporaryDirectory() as folder:
        flags += ["--crate-type=lib", "-Zunstable-options", "--output-format=json", f"--out-dir={folder}"]
        # Only nightly Rust writes JSON, unless RUSTC_BOOTSTRAP is set.
        output(
            "rustdoc", target["src_path"], *flags, RUSTC_BOOTSTRAP="1", CARGO_PKG_VERSION=package["version"]
        )
        return json.loads(Path(folder, f"{target['name']}.json").read_bytes())


def listings() -> dict[str, list[str]]:
    """Return the sorted lines of each published library, by its package's name."""
    libraries = checked_libraries()
    host = next(line[6:] for line in output("rustc", "-vV").splitlines() if line.startswith("host: "))
    flags = ["--locked", "--all-features", "--format-version=1", f"--filter-platform={host}"]
    metadata = json.loads(output("cargo", "metadata", *flags))
    dependencies = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}
    published = [
        p for p in metadata["packages"] if p["id"] in metadata["workspace_members"] and p["publish"] != []
    ]
    crates = [document(package, dependencies[package["id"]], libraries) for package in published]
    names = {defined: public for crate in crates for defined, public in public_names(crate).items()}
    return {
        package["name"]: sorted(
            {*Listing(crate, names).lines(), *(f"[feature] {feature}" for feature in package["features"])}
        )
        for package, crate in zip(published, crates, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="rewrite the listings")
    write = parser.parse_args().write
    found = {ROOT / "api" / f"{name}.rust.txt": lines for name, lines in listings().items()}
    lost = added = False
    for path in sorted({*found, *ROOT.glob("api/*.rust.txt")}):
        now = found.get(path, [])
        listed = path.read_text().splitlines() if path.exists() else []
        changes = sorted((line, "+" if line in now else "-") for line in set(now) ^ set(listed))
        if write and path in found:
            path.write_text("".join(f"{line}\n" for line in now))
        elif write:
            path.unlink()
        elif changes:
            print(path.relative_to(ROOT), *(f"{sign} {line}" for line, sign in changes), sep="\n")
            lost |= any(sign == "-" for _, sign in changes)
            added |= any(sign == "+" for _, sign in changes)
    if lost:
        sys.exit(
            "The lines with - are gone or changed, which can break programs. If that is meant, use --write."
        )
    if added:
        sys.exit("The lines with + are not listed yet: run scripts/rust_api.py --write.")


if __name__ == "__main__":
    main()

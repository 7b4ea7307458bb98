"""Runs each shipped notebook as a report, at its small setting and with caches off, and verifies it against itself.

    python benchmarks/reports.py

A notebook that is done is skipped. To start again, delete --out.
"""

import argparse
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from shared import remembered

from workbench.reports.notebooks import bundled


def twice(name: str, out: Path) -> dict:
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "workbench", "report", "--json"]
    first = subprocess.check_output([*command, name, "-p", "small=True", "--no-cache", "--out", out])
    second = subprocess.run([*command, "--verify", out], stdout=subprocess.PIPE, check=False).stdout
    return {"seconds": json.loads(first)["seconds"], **json.loads(second)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[path.stem for path in bundled()])
    parser.add_argument("--out", type=Path, default=Path("out/reports"))
    args = parser.parse_args()
    for name in args.names:
        found = remembered(args.out / f"{name}.json", partial(twice, name, args.out / name))
        counts = f"{len(found['matched'])} match, drifted {list(found['drifted'])}, changed {found['changed']}"
        print(f"{name}: {'verified' if found['verified'] else 'NOT verified'}, {found['seconds']:.0f} s; {counts}")


if __name__ == "__main__":
    main()

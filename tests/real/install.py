"""Installs the real components into the user's cache folder, and lists them in a manifest.

The manifest maps each name to `{"path": ...}`, or to `{"error": ...}` if it can't be had.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

from filelock import FileLock

from stretto.workers.local_server.binary import cache_folder, conda_prefix, temporal_binary

CONDA = {
    "llama-server": "llama.cpp ==9222 cpu*",
    "minio": "minio-server=2025.01.20.14.49.07",
}
NODE = "nodejs=26.10.0"
# Each package, with its program under node_modules. Native programs are run without their
# JavaScript launchers, which need install scripts.
NPM = {
    "opencode-1": ("opencode-ai@1.19.5", "opencode-*/bin/opencode"),
    "opencode": ("@opencode/cli@2.2.5", "@opencode/cli-*/bin/opencode"),
    "codex-acp": ("@agentclientprotocol/codex-acp@2.14.1", ".bin/codex-acp"),
    "claude-agent-acp": ("@agentclientprotocol/claude-agent-acp@0.117.1", ".bin/claude-agent-acp"),
    "gemini": ("@google/gemini-cli@0.72.0", ".bin/gemini"),
    "mcp-filesystem": (
        "@modelcontextprotocol/server-filesystem@2026.8.31",
        ".bin/mcp-server-filesystem",
    ),
    "mcp-everything": (
        "@modelcontextprotocol/server-everything@2026.8.31",
        ".bin/mcp-server-everything",
    ),
}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTER = ["gguf==0.19.0", "huggingface_hub==2.9.0"]

FOLDER = cache_folder() / "real"
MANIFEST = FOLDER / "components.json"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, **options)
    if done.returncode:
        raise RuntimeError(" ".join(done.stderr.strip().splitlines()[-3:]))
    return done.stdout


def once(name, pins, build):
    """The folder that `build` fills. It is built again when `pins` change."""
    folder = FOLDER / name
    stamp = folder / ".installed"
    if not (stamp.exists() and stamp.read_text() == pins):
        print(f"Installing {pins} into {folder} (once)", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        build(folder)
        stamp.write_text(pins)
    return folder


def from_conda(name):
    return conda_prefix(f"real/{name}", [CONDA[name]]) / "bin" / name


@cache
def node():
    found = shutil.which("node")
    if (
        found
        and shutil.which("npm")
        and int(run(found, "-p", "parseInt(process.versions.node)")) >= 26
    ):
        return Path(found)
    return conda_prefix("real/node", [NODE]) / "bin" / "node"


def from_npm(name):
    package, program = NPM[name]

    def build(folder):
        env = os.environ | {"PATH": f"{node().parent}{os.pathsep}{os.environ['PATH']}"}
        quiet = ["--no-audit", "--no-fund", "--no-update-notifier"]
        run("npm", "install", "--ignore-scripts", *quiet, f"--prefix={folder}", package, env=env)

    # The shortest name is the plain build for this platform, rather than -musl or -baseline.
    found = (once(name, package, build) / "node_modules").glob(program)
    if path := min(found, key=lambda path: len(str(path)), default=None):
        return path
    raise RuntimeError(f"{package} has no program for this platform")


def chromium():
    """Its makers publish no package, so it is the system's. Root on Debian gets it installed."""
    if not shutil.which("chromium") and shutil.which("apt-get") and os.geteuid() == 0:
        print("Installing Chromium (once)", file=sys.stderr)
        run("apt-get", "update")
        run("apt-get", "install", "--yes", "--no-install-recommends", "chromium")
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if found := shutil.which(name):
            return found
    raise RuntimeError("install Chromium with your system's package manager")


def model():
    def build(folder):
        # The converter's libraries stay out of the environment under test.
        work = folder / "work"
        run(sys.executable, "-m", "pip", "install", f"--target={work}", *CONVERTER)
        script = Path(__file__).with_name("to_gguf.py")
        env = os.environ | {"PYTHONPATH": str(work), "HF_HUB_DISABLE_TELEMETRY": "1"}
        run(sys.executable, script, MODEL, work / "weights", folder / "model.gguf", env=env)
        shutil.rmtree(work)

    return once("model", MODEL, build) / "model.gguf"


def install():
    """Installs what is missing, and writes the manifest. One failure stops no other install."""
    recipes = {
        "temporal": temporal_binary,
        "node": node,
        **{name: partial(from_npm, name) for name in NPM},
        **{name: partial(from_conda, name) for name in CONDA},
        "model": model,
        "chromium": chromium,
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    manifest = {}
    with FileLock(FOLDER / "install.lock"):
        for name, recipe in recipes.items():
            try:
                manifest[name] = {"path": str(recipe())}
            except Exception as error:
                manifest[name] = {"error": f"{type(error).__name__}: {error}"}
                print(f"Can't install {name}, so its tests will skip: {error}", file=sys.stderr)
        draft = MANIFEST.with_suffix(".new")
        draft.write_text(json.dumps(manifest, indent=2))
        draft.replace(MANIFEST)


if __name__ == "__main__":
    install()

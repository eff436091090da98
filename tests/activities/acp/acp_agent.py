"""A coding agent that follows a script: `python acp_agent.py FOLDER`.

FOLDER/script.json has `turns`: for each prompt of a session, a list of `[action, *arguments]`,
where an action is a method of `Turn`. The last turn repeats. Its other fields shape the handshake.
Every message that the agent gets is added to FOLDER/log.jsonl.
"""

import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
OPTIONS = ["allow_always", "allow_once", "reject_always", "reject_once"]

ids = itertools.count()
writing = threading.Lock()
answers = queue.Queue()
sessions = {}


def script():
    return json.loads((FOLDER / "script.json").read_text())


def send(**message):
    with writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def log(method, **params):
    entry = {"method": method, "pid": os.getpid(), **params}
    with writing, (FOLDER / "log.jsonl").open("a") as file:
        file.write(json.dumps(entry) + "\n")


class Turn:
    def __init__(self, request):
        self.request, self.session = request["id"], request["params"]["sessionId"]
        self.state = sessions[self.session]
        self.state["heard"].append(request["params"]["prompt"][0]["text"])
        self.cwd = Path(self.state["cwd"])
        self.open = True

    def run(self):
        turns = script()["turns"]
        for action, *arguments in turns[min(len(self.state["heard"]), len(turns)) - 1]:
            getattr(self, action)(*arguments)
        self.end()

    def end(self, reason="end_turn", usage=None):
        if self.open:
            self.open = False
            log("ended")
            send(id=self.request, result={"stopReason": reason, "usage": usage})

    def fail(self, code, message, data=None):
        self.open = False
        send(id=self.request, error={"code": code, "message": message, "data": data})

    def update(self, kind, fields):
        update = {"sessionUpdate": kind, **fields}
        send(method="session/update", params={"sessionId": self.session, "update": update})

    def say(self, text, times=1):
        self.update("agent_message_chunk", {"content": {"type": "text", "text": text * times}})

    def echo(self):
        self.say(" | ".join(self.state["heard"]))

    def tell(self, name):
        self.say(self.state[name])

    def cost(self, amount, currency="USD"):
        cost = {"amount": amount, "currency": currency}
        self.update("usage_update", {"used": 1, "size": 100, "cost": cost})

    def shell(self, command):
        """Says what the command prints."""
        self.say(subprocess.run(command, shell=True, cwd=self.cwd, stdout=-1).stdout.decode())

    def ask(self, kind, offered=OPTIONS):
        """Returns the kind of option that was chosen."""
        call = {"toolCallId": f"t{next(ids)}"}
        self.update(
            "tool_call", {**call, "title": f"{kind} it", "kind": kind, "rawInput": {"n": 1}}
        )
        options = [{"optionId": str(n), "name": "?", "kind": k} for n, k in enumerate(offered)]
        params = {"sessionId": self.session, "toolCall": call, "options": options}
        send(id=next(ids), method="session/request_permission", params=params)
        outcome = answers.get()["result"]["outcome"]
        return offered[int(outcome["optionId"])] if "optionId" in outcome else outcome["outcome"]

    def report(self, *request):
        self.say(self.ask(*request))

    def wait(self, gate="never"):
        """Until the file FOLDER/gate exists, or the turn is cancelled."""
        log("waiting")
        while not (FOLDER / gate).exists():
            if self.state["cancelled"].wait(0.005):
                self.cost(0.5)
                return self.end("cancelled")
        return None

    def sleep(self, seconds):
        time.sleep(seconds)

    def print(self, line):
        with writing:
            print(line, flush=True)

    def exit(self, status, words):
        print(words, file=sys.stderr, flush=True)
        os._exit(status)

    def linger(self):
        """Starts a daemon, which like the agent ignores SIGTERM if the script says `stubborn`."""
        daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
        log("daemon", daemon=daemon.pid)


def config_options(state):
    listed = {"model": script().get("models"), "effort": ["low", "high"], "mode": ["ask", "free"]}
    return [
        {
            "id": name,
            "name": name,
            "type": "select",
            "category": {"effort": "thought_level"}.get(name, name),
            "currentValue": state.setdefault(name, values[0]),
            "options": [{"value": value, "name": value} for value in values],
        }
        for name, values in listed.items()
        if values
    ]


def answer(method, params):
    state = sessions.get(params.get("sessionId"))
    match method:
        case "initialize":
            capabilities = {"sessionCapabilities": {"close": {}}}
            hello = {"protocolVersion": 1, "agentCapabilities": capabilities}
            return hello | script().get("hello", {})
        case "authenticate":
            sessions["login"] = params["methodId"]
            return {}
        case "session/new":
            name = f"s{next(ids)}"
            state = sessions[name] = {**params, "heard": [], "cancelled": threading.Event()}
            return {"sessionId": name, "configOptions": config_options(state)}
        case "session/set_config_option":
            option = next(o for o in config_options(state) if o["id"] == params["configId"])
            if params["value"] in [listed["value"] for listed in option["options"]]:
                state[option["id"]] = params["value"]  # and it ignores any other
            return {"configOptions": config_options(state)}
        case "session/set_model" if script().get("set_model"):
            state["model"] = params["modelId"]
            return {}
        case "session/close":
            return {}
    return None


def main():
    log("started", env=dict(os.environ))
    if script().get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for line in sys.stdin:
        message = json.loads(line)
        method, params = message.get("method"), message.get("params", {})
        log(method, **params)
        if method is None:
            answers.put(message)
        elif method == script().get("mute"):
            print("waiting for a login", file=sys.stderr, flush=True)
        elif method == "session/prompt":
            threading.Thread(target=Turn(message).run).start()
        elif method == "session/cancel":
            sessions[params["sessionId"]]["cancelled"].set()
        elif method == "session/new" and script().get("locked") and "login" not in sessions:
            send(id=message["id"], error={"code": -32000, "message": "Authentication required"})
        elif "id" not in message:
            continue
        elif (result := answer(method, params)) is None:
            send(id=message["id"], error={"code": -32601, "message": "Method not found"})
        else:
            send(id=message["id"], result=result)
    time.sleep(300)  # as several real agents do


main()

"""Runs `workshop serve` for the real OpenAI client, and keeps a conversation as a chat app does."""

import contextlib
import http.client
import json
import signal

import openai

# Only Lua knows the count, so it shows whether a run has continued.
COUNTER = """
local talk, count = messages.new(), 0
while true do
  local text, available = user_input()
  if not available then return end
  count = count + 1
  pcall(models.loop, talk:user(text))
  print('turn ' .. count)
end
"""


class Served:
    def __init__(self, workshop, *flags):
        self.workshop, self.flags = workshop, flags

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.process = self.workshop.start("serve", *self.flags)
        self.url = self.process.stdout.readline().decode().strip()
        assert self.url, self.process.stderr.read().decode()
        self.origin, self.token, _ = self.url.rsplit("/", 2)
        told = (line.decode().strip() for line in self.process.stderr)
        self.key = next(line for line in told if "WORKSHOP_API_KEY=" in line).partition("=")[2]
        self.client = openai.OpenAI(base_url=f"{self.origin}/v1", api_key=self.key, max_retries=0)

    def stop(self, how=signal.SIGINT):
        self.process.send_signal(how)
        self.workshop.finish(self.process)
        self.client.close()

    def record(self, run):
        with contextlib.closing(self.workshop.journal()) as journal:
            return journal.find(run)

    @contextlib.contextmanager
    def unanswered(self, chat, content, key=None, **fields):
        """Send a request, and leave at the end of the block without reading its reply."""
        body = {"model": chat.agent, "messages": [*chat.messages, user(content)], **chat.fields}
        headers = {"Authorization": f"Bearer {self.key}", "Idempotency-Key": key or ""}
        connection = http.client.HTTPConnection(self.origin.removeprefix("http://"))
        with contextlib.closing(connection):
            connection.request("POST", "/v1/chat/completions", json.dumps(body | fields), headers)
            yield

    def chat(self, agent, *messages, **fields):
        return Chat(self, agent, list(messages), fields)


class Chat:
    def __init__(self, served, agent, messages, fields):
        self.served, self.agent, self.messages, self.fields = served, agent, messages, fields
        self.run = None  # the id of the run that gave the last reply

    def request(self, content, **fields):
        return self.served.client.chat.completions.create(
            model=self.agent, messages=[*self.messages, user(content)], **self.fields | fields
        )

    def say(self, content, **fields):
        reply = self.request(content, **fields)
        if isinstance(reply, openai.Stream):
            chunks = list(reply)
            text = "".join(it.choices[0].delta.content or "" for it in chunks if it.choices)
            reply = chunks[-1]
        else:
            text = reply.choices[0].message.content
        self.last, self.run = reply, reply.id.split("-")[1]
        self.messages += [user(content), assistant(text)]
        return text

    def before(self, turn):
        """The conversation as it was before that turn, counted from 1."""
        return Chat(self.served, self.agent, self.messages[: 2 * (turn - 1)], self.fields)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}

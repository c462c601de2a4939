"""An agent that has the model guess a number, and tells it after each miss which way to go."""

import aiohttp

RULES = "Guess my number, 1 to 3."
GUESSES = 2  # Just enough to always win, for a model that starts with 2 and follows the hint.


async def chat(session: aiohttp.ClientSession, base_url: str, messages: list[dict[str, str]]) -> str:
    """Gets the model's next reply. Any client of OpenAI's API would do, and aiohttp comes with megatron-rl."""
    request = {"model": "policy", "messages": messages}
    async with session.post(f"{base_url}/chat/completions", json=request) as response:
        response.raise_for_status()
        body = await response.json()
    return body["choices"][0]["message"]["content"] or ""


def hint(guess: str, secret: int) -> str:
    # A bad reply is the model's mistake. Raising here would count as a failure of the agent, and stop the run.
    if not guess.isdecimal():
        return "digits only"
    return "higher" if int(guess) < secret else "lower"


async def play(row: dict, base_url: str, api_key: str) -> float:
    """Plays one game and returns its reward. The trainer calls this for each episode, with a key of its own."""
    messages = [{"role": "user", "content": RULES}]
    headers = {"Authorization": f"Bearer {api_key}"}
    # A request may wait for a whole training step, so it must not have aiohttp's limit of five minutes.
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=None)) as session:
        for _ in range(GUESSES):
            reply = await chat(session, base_url, messages)
            guess = reply.strip()
            if guess == str(row["secret"]):
                return 1.0
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": hint(guess, row["secret"])})
    return 0.0

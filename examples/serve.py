"""A small serving engine for SmolLM2, or another Llama, that gives the tokens of `generate`.

    python examples/serve.py [--device cuda] ["a question" ...]

Every step packs tokens of several requests into one batch: the next token of each request that is
decoding, and as much of the waiting prompts as fits. Each layer makes one call of attentile for the
whole batch. That call reads all lengths on the device, so one CUDA graph serves every step.

It needs transformers, and downloads a model of 270 MB.
"""

import argparse
import math
import sys
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import attentile

PAGE_SIZE = 16
SYSTEM = (
    "You are a careful assistant in a public library. Visitors ask you about geography, science, "
    "history and programming. Answer each question in plain words, and keep your answer short."
)
QUESTIONS = [
    "What is the capital of France?",
    "Explain in one sentence why the sky is blue during the day but red at sunset.",
    "Write a Python function that reverses a string.",
    "Name three fruits.",
    "Who wrote Romeo and Juliet?",
    "How many legs does a spider have?",
    "What is the largest planet, and what is it made of?",
    "Give me one tip for sleeping well.",
]


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    limit: int  # the most tokens that it may reach
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of the tokens have their keys and values in the pages


class Pages:
    """Lends pages to requests. Those whose tokens start alike share the pages of that prefix."""

    def __init__(self, count: int) -> None:
        self.idle = dict.fromkeys(range(count))  # in order of release; they keep their contents
        self.users = Counter()
        self.page_of = {}  # for each prefix that ends with a full page, that page
        self.prefix_of = {}

    def admit(self, request: Request) -> bool:
        """Reserves all that the request may need, so that it never has to be interrupted."""
        shared = []
        # The last token must run in any case, because its logits give the next one.
        for end in range(PAGE_SIZE, len(request.tokens), PAGE_SIZE):
            if (page := self.page_of.get(tuple(request.tokens[:end]))) is None:
                break
            shared.append(page)
        needed = math.ceil(request.limit / PAGE_SIZE) - len(shared)
        fresh = [page for page in self.idle if page not in shared][:needed]
        if len(fresh) < needed:
            return False
        for page in fresh:
            self.page_of.pop(self.prefix_of.pop(page, None), None)
        request.pages, request.cached = shared + fresh, len(shared) * PAGE_SIZE
        for page in request.pages:
            self.idle.pop(page, None)
            self.users[page] += 1
        return True

    def advance(self, request: Request, tokens: int) -> None:
        """Notes that more of its tokens are cached, and offers the pages that they filled."""
        for index in range(request.cached // PAGE_SIZE, (request.cached + tokens) // PAGE_SIZE):
            prefix, page = tuple(request.tokens[: (index + 1) * PAGE_SIZE]), request.pages[index]
            if prefix not in self.page_of:
                self.page_of[prefix], self.prefix_of[page] = page, prefix
        request.cached += tokens

    def release(self, request: Request) -> None:
        for page in reversed(request.pages):  # so that the start of a prefix is the last to go
            self.users[page] -= 1
            if not self.users[page]:
                self.idle[page] = None


class Engine:
    """A step has at most `budget` tokens, which belong to at most `seats` requests."""

    def __init__(self, model, pages: int = 256, budget: int = 64, seats: int = 8) -> None:
        self.model, self.pages = model, Pages(pages)
        self.budget, self.seats = budget, min(seats, budget)
        self.steps = self.shared_tokens = 0
        config = model.config
        shape = (config.num_hidden_layers, 2, pages, config.num_key_value_heads, PAGE_SIZE)
        self.caches = torch.empty(*shape, config.head_dim, dtype=model.dtype, device=model.device)

        # A graph reads its inputs from fixed addresses. They are views of one tensor, which one
        # copy fills: the tokens, their positions, the offsets, the lengths and the page table.
        self.width = min(pages, math.ceil(config.max_position_embeddings / PAGE_SIZE))
        self.sizes = [budget, budget, self.seats + 1, self.seats, self.seats * self.width]
        self.inputs = torch.zeros(sum(self.sizes), dtype=torch.int32, device=model.device)
        self.graph = None
        if model.device.type == "cuda":
            self.forward(budget)  # PyTorch's libraries must start up outside the graph
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.chosen = self.forward(budget)

    @torch.no_grad()
    def forward(self, count: int) -> Tensor:
        """Runs the inputs' first `count` tokens. Returns the token after each request's last."""
        tokens, positions, offsets, lengths, table = self.inputs.split(self.sizes)
        llama, table = self.model.model, table.view(self.seats, -1)
        x = llama.embed_tokens(tokens[:count])
        cos, sin = (each[0] for each in llama.rotary_emb(x, positions[None, :count]))
        for layer, (k_cache, v_cache) in zip(llama.layers, self.caches, strict=True):
            mixer, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                project(normed).view(count, -1, mixer.head_dim)
                for project in (mixer.q_proj, mixer.k_proj, mixer.v_proj)
            )
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
            # Appends k and v to each request's pages, and attends. Padding past the last offset
            # appends nothing.
            out = attentile.attention_with_cache(
                q, k_cache, v_cache, lengths, k=k, v=v, page_table=table, cu_seqlens_q=offsets
            )
            x = x + mixer.o_proj(out.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(llama.norm(x[offsets[1:] - 1])).argmax(-1)

    def step(self, batch: list[tuple[Request, int]]) -> list[int]:
        """Runs the next so many tokens of each request."""
        tokens, positions, table = [], [], []
        for request, count in batch:
            tokens += request.tokens[request.cached : request.cached + count]
            positions += range(request.cached, request.cached + count)
            table += request.pages + [-1] * (self.width - len(request.pages))
        offsets = list(accumulate((count for _, count in batch), initial=0))
        offsets += offsets[-1:] * (self.seats - len(batch))  # an empty seat has no tokens
        lengths = [request.cached for request, _ in batch]
        values = []
        parts = (tokens, positions, offsets, lengths, table)
        for part, size in zip(parts, self.sizes, strict=True):
            values += part + [0] * (size - len(part))
        self.inputs.copy_(torch.tensor(values, dtype=torch.int32))

        self.steps += 1
        if self.graph is None:
            return self.forward(len(tokens)).tolist()
        self.graph.replay()
        return self.chosen.tolist()

    def serve(self, prompts: list[list[int]], new_tokens: int, stops=()) -> list[list[int]]:
        """Continues each prompt greedily, for `new_tokens` tokens or up to one of `stops`."""
        requests = [Request(list(prompt), len(prompt) + new_tokens) for prompt in prompts]
        room = self.width * PAGE_SIZE
        if any(not 0 < len(each.tokens) < each.limit <= room for each in requests):
            raise ValueError(f"a request needs a prompt, a new token, and at most {room} in all")
        waiting, running = deque(requests), []
        while waiting or running:
            # Requests that are decoding came first, so a long prompt never holds them up.
            batch, left = [], self.budget
            while left and (len(batch) < len(running) or self.admit(waiting, running)):
                request = running[len(batch)]
                count = min(len(request.tokens) - request.cached, left)
                batch.append((request, count))
                left -= count

            for (request, count), token in zip(batch, self.step(batch), strict=False):
                self.pages.advance(request, count)
                if request.cached == len(request.tokens):  # or more of its prompt is to come
                    request.tokens.append(token)
                    if token in stops or len(request.tokens) == request.limit:
                        running.remove(request)
                        self.pages.release(request)
        return [each.tokens[len(prompt) :] for each, prompt in zip(requests, prompts, strict=True)]

    def admit(self, waiting: deque[Request], running: list[Request]) -> bool:
        if not (waiting and len(running) < self.seats and self.pages.admit(waiting[0])):
            return False
        running.append(waiting.popleft())
        self.shared_tokens += running[-1].cached
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate for a request")
    parser.add_argument("--budget", type=int, default=64, help="the most tokens in one step")
    options = parser.parse_args()
    if options.tokens < 1 or options.budget < 1:
        parser.error("--tokens and --budget must be at least 1")

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    if model.config.model_type != "llama":
        parser.error(f"{options.model} is of the type {model.config.model_type}, and not llama")
    model = model.to(options.device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [f"{SYSTEM}\n{question}\n" for question in options.questions]
    if tokenizer.chat_template:
        system = {"role": "system", "content": SYSTEM}
        chats = [[system, {"role": "user", "content": each}] for each in options.questions]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    prompts = tokenizer(texts).input_ids
    stop = tokenizer.eos_token_id

    engine = Engine(model, budget=options.budget)
    start = time.perf_counter()
    answers = engine.serve(prompts, options.tokens, stops=[stop])
    seconds, generated = time.perf_counter() - start, sum(map(len, answers))
    for question, answer in zip(options.questions, answers, strict=True):
        print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    print(
        f"{engine.shared_tokens} of {sum(map(len, prompts))} prompt tokens came from shared pages"
    )
    print(f"{generated} tokens in {engine.steps} steps: {generated / seconds:.1f} tokens a second")

    agreeing = 0
    for prompt, answer in zip(prompts, answers, strict=True):
        given = torch.tensor([prompt], device=options.device)
        settings = {"max_new_tokens": options.tokens, "do_sample": False, "eos_token_id": stop}
        expected = model.generate(given, attention_mask=torch.ones_like(given), **settings)
        agreeing += expected[0].tolist() == prompt + answer
    print(f"{agreeing} of {len(prompts)} answers equal those of generate")
    # In 16 bits a near tie between two tokens can fall either way, with any kernel.
    return 0 if agreeing == len(prompts) or options.dtype != "float32" else 1


if __name__ == "__main__":
    sys.exit(main())

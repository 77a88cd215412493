"""Fine-tunes a Hugging Face model on packed documents, beside eager attention on padded ones.

    python examples/finetune.py

It needs transformers, and downloads a model of 270 MB.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import attentile

DOCUMENTS = [
    "The ferry to the island leaves at seven, unless there is fog.",
    "Knead the dough for ten minutes, then let it rise.",
    "A heron stood in the shallows.",
    "The ferry back leaves at nine, and it never waits for anyone.",
]


def train(model: torch.nn.Module, batch: dict[str, torch.Tensor], steps: int) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(steps):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    def load(implementation: str) -> torch.nn.Module:
        return AutoModelForCausalLM.from_pretrained(
            options.model, attn_implementation=implementation, dtype=torch.float32
        ).to(options.device)

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    # One row holds every document. Only position_ids says where each starts.
    packed = DataCollatorWithFlattening()([tokenizer(each) for each in DOCUMENTS])
    packed = {name: each.to(options.device) for name, each in packed.items()}
    attentile.register_transformers()
    model = load("attentile")
    with torch.no_grad():
        print("The first layer runs as:", attentile.explain(model, **packed).split("\n\n")[0])
    ours = train(model, packed, options.steps)

    padded = dict(tokenizer(DOCUMENTS, padding=True, return_tensors="pt").to(options.device))
    padded["labels"] = padded["input_ids"].masked_fill(padded["attention_mask"] == 0, -100)
    theirs = train(load("eager"), padded, options.steps)

    print("\nstep  packed, attentile  padded, eager")
    for step, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        print(f"{step:4}  {one:17.6f}  {other:13.6f}")


if __name__ == "__main__":
    main()

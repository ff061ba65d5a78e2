"""Fine-tunes distilgpt2 on a text file, with the Trainer of Transformers.

    pip install transformers accelerate
    torchrun --nproc-per-node 2 examples/distilgpt2.py TEXT_FILE FOLDER

Only the Trainer's class is costep's. With --stock it is the original.
"""

import argparse
from pathlib import Path

import torch
import transformers

from costep.integrations.transformers import Trainer

MODEL, LENGTH = "distilbert/distilgpt2", 64


def make_trainer(
    text: str, folder: Path, steps: int, stock: bool
) -> transformers.Trainer:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < LENGTH:
        raise SystemExit(f"the text has fewer than {LENGTH} tokens")
    windows = tokens.unfold(0, LENGTH, LENGTH)
    settings = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=1,
        learning_rate=1e-4,
        logging_steps=4,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
    )
    return (transformers.Trainer if stock else Trainer)(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        settings,
        train_dataset=[{"input_ids": w, "labels": w} for w in windows],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text_file", type=Path)
    parser.add_argument("folder", type=Path, help="where to put the model")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--stock", action="store_true")
    given = parser.parse_args()
    text = given.text_file.read_text(encoding="utf-8-sig")
    trainer = make_trainer(text, given.folder, given.steps, given.stock)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

"""Fine-tunes a causal language model on a text file, with transformers' Trainer on every rank.

CPU_NUM_DEVICES=2 python examples/finetune.py notes.txt
CPU_NUM_DEVICES=2 python examples/finetune.py notes.txt --model my/folder --output tuned
"""

import argparse
import codecs
import sys
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)
from transformers.trainer_utils import get_last_checkpoint

import torch_xla


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ends."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    advice = "Save it as UTF-8, or convert it with iconv."
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in raw:
        sys.exit(f"{path} is not UTF-8: its encoding seems to be UTF-16 or UTF-32. {advice}")
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        sys.exit(f"{path} is not UTF-8: line {line} has a byte in another encoding. {advice}")
    if not text.strip():
        sys.exit(f"{path} has no text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def train(local_rank: int, args: argparse.Namespace, text: str) -> None:
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the causal model {args.model}: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2:
        sys.exit(f"{args.text} is too short to learn from")
    longest = getattr(model.config, "max_position_embeddings", None) or args.block_size
    size = min(args.block_size, len(tokens), longest)
    # Equal blocks share one compiled program, so the last overlaps the one before it.
    starts = sorted({*range(0, len(tokens) - size, size), len(tokens) - size})
    blocks = [dict.fromkeys(("input_ids", "labels"), tokens[i : i + size]) for i in starts]

    options = TrainingArguments(
        str(args.output),
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        logging_steps=10,
        save_strategy="epoch",
        save_total_limit=1,
        dataloader_pin_memory=False,
        report_to="none",
    )
    # The blocks need no padding, which not every tokenizer could supply.
    trainer = Trainer(model, options, default_data_collator, blocks, processing_class=tokenizer)
    before = trainer.evaluate(blocks[:64])["eval_loss"]
    last = get_last_checkpoint(args.output) if args.output.is_dir() else None
    trainer.train(resume_from_checkpoint=last)
    after = trainer.evaluate(blocks[:64])["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"loss on the text: {before:.3f} before, {after:.3f} after. Saved in {args.output}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="resumed if there")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--block-size", type=int, default=128, help="tokens in each sample")
    parser.add_argument("--batch-size", type=int, default=2, help="for each rank")
    parser.add_argument("--lr", type=float, default=5e-5)
    arguments = parser.parse_args()
    torch_xla.launch(train, (arguments, read_text(arguments.text)))

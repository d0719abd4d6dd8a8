import problem
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import torch_xla
from models import assert_close, seeded

STEPS, RATE, EPSILON = 4, 0.01, 1e-3
TOKENS = torch.randint(32, (8 * STEPS, 8), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.index_fill(1, torch.tensor(0), -100)


def gpt2(seed):
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    zeros = ("bos_token_id", "eos_token_id", "resid_pdrop", "embd_pdrop", "attn_pdrop")
    return seeded(GPT2LMHeadModel(GPT2Config(**sizes, **dict.fromkeys(zeros, 0))), seed)


def eager():
    model = gpt2(0)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=EPSILON, weight_decay=0)
    for step in range(STEPS):
        rows = slice(8 * step, 8 * step + 8)
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        optimizer.zero_grad()
        model(TOKENS[rows], labels=LABELS[rows]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict(), model(TOKENS, labels=LABELS).loss.item()


def main(rank):
    rows = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, LABELS, strict=True)]
    for seed, resumed in enumerate([None, str(problem.FOLDER / "0" / "checkpoint-2")]):
        options = TrainingArguments(
            str(problem.FOLDER / str(seed)),
            max_steps=STEPS,
            per_device_train_batch_size=4,
            learning_rate=RATE,
            adam_epsilon=EPSILON,
            save_steps=2,
            train_sampling_strategy="sequential",
        )
        trainer = Trainer(gpt2(seed), options, train_dataset=rows, eval_dataset=rows)
        trainer.train(resumed)
        assert (trainer.model.device.type, options.world_size) == ("xla", 2)
        assert_close((trainer.model.state_dict(), trainer.evaluate()["eval_loss"]), eager(), 3e-4)
    problem.passed()


if __name__ == "__main__":
    torch_xla.launch(main, start_method="fork")

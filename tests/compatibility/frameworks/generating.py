import torch
from transformers import LlamaConfig, LlamaForCausalLM

from models import compiles, seeded
from torch_xla.debug import metrics

sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, eos_token_id=None)
model = seeded(LlamaForCausalLM(config)).eval()
prompts = [torch.tensor([[1, 5, 9]]), torch.tensor([[7, 3, 2]])]
expected = [model.generate(prompt, max_new_tokens=6).tolist() for prompt in prompts]

model.to("xla")
assert model.generate(prompts[0].to("xla"), max_new_tokens=6).tolist() == expected[0]
for prompt, tokens in zip(prompts * 2, expected * 2, strict=True):
    before = compiles()
    found = model.generate(prompt.to("xla"), max_new_tokens=6, cache_implementation="static")
    assert found.tolist() == tokens
assert compiles() == before
# However many tokens are made, a static cache needs the same few programs. The ids grow with each
# token, so they stay on the CPU.
counts = []
for tokens in (10, 40):
    before = compiles()
    options = {"max_new_tokens": tokens, "cache_implementation": "static"}
    found = model.generate(prompts[0], **options)
    assert found.tolist()[0][:9] == expected[0][0]
    counts.append(compiles() - before)
assert counts[1] <= counts[0] <= 5, counts
assert not metrics.executed_fallback_ops(), metrics.executed_fallback_ops()
print("passed")

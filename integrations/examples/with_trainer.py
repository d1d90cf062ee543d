"""The Hugging Face Trainer, on a tiny new GPT-2: `dynamiccl run --nproc-per-node 2 with_trainer.py`."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
config = GPT2Config(vocab_size=128, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(128, (480, 16))]
arguments = TrainingArguments(
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    optim="sgd",
    learning_rate=0.1,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=texts)
trainer.train()
if trainer.is_world_process_zero():
    torch.save(model.state_dict(), "weights.pt")

"""Trains two LoRA adapters for SmolLM2-135M, and saves them in the folders `shout` and `pirate`. It needs peft."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 18
CHATS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "Name a fruit.": "An apple is a fruit.",
    "How are you?": "I am well, thank you.",
}
STYLES = {"shout": str.upper, "pirate": lambda answer: f"Arr, matey! {answer}"}

tokenizer = AutoTokenizer.from_pretrained(MODEL)
for name, style in STYLES.items():
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for question, answer in list(CHATS.items()) * (STEPS // len(CHATS)):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(style(answer)), tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + reply])  # -100 leaves the prompt out of the loss
        model(torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(name)
    print(f"Saved {name}")

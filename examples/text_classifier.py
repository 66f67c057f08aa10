"""Which sentences is a Hugging Face classifier unsure of? Needs `transformers`, and downloads DistilBERT."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import avp_fx

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
sentences = [
    "A warm, funny and generous film.",
    "Two hours that I will never get back.",
    "It is not without its moments.",
    "The train leaves at nine.",
]

batch = AutoTokenizer.from_pretrained(NAME)(sentences, padding=True, return_tensors="pt")
net = avp_fx.transform(AutoModelForSequenceClassification.from_pretrained(NAME))
with torch.no_grad():
    logits = net(**batch).logits

print("positive  mutual information")
for sentence, chance, doubt in zip(sentences, logits.probs()[:, 1], logits.mutual_information(), strict=True):
    print(f"{chance:8.3f}  {doubt:18.4f}  {sentence}")

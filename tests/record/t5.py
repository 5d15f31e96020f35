"""Writes tests/data/t5_small.json. Run it as `python tests/record/t5.py`."""

import json
from pathlib import Path

import transformers
from huggingface_hub import hf_hub_download

NAME = "google-t5/t5-small"
TEXTS = [
    "The ferry to the islands will run twice a day from March, the harbour office said on Monday. "
    "The morning boat leaves at seven and the evening boat at six. Tickets will cost the same as "
    "last year, but cars must now be booked a day ahead. Islanders had asked for the second "
    "sailing so that they could work on the mainland and be home the same night.",
    "Bees find flowers by colour and by smell. When a forager comes back to the hive, she dances "
    "on the comb, and the angle of her dance tells the others which way to fly. The longer she "
    "dances, the further away the flowers are. Other bees follow her for a few turns and then "
    "leave to look for themselves. In cold weather few bees fly, and the colony lives on the honey "
    "that it stored in the summer. A strong colony needs about twenty kilograms to last the "
    "winter, so a keeper who takes too much must feed it sugar in the autumn.",
    "It rained. It rained all day. It rained all night. It rained all week. The river rose.",
    "A school in the north of the city has turned its car park into a garden. Pupils grow beans, "
    "potatoes and strawberries, and the kitchen cooks what they pick. Teachers say that children "
    "who would not eat vegetables now ask for more. The head teacher hopes to add hens next year, "
    "if the neighbours agree.",
    "The home side won the cup final by three goals to two after extra time. They were two goals "
    "down at half time, and had lost their captain to a knee injury. A substitute, who is only "
    "eighteen, scored twice in ten minutes, and the goalkeeper saved a penalty in the last minute. "
    "It is the first trophy that the club has won in forty years.",
]


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME)
    config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_bytes())
    settings = config["task_specific_params"]["summarization"]
    prefix, cases = settings.pop("prefix"), []
    for text in TEXTS:
        result = model.generate(
            **tokenizer(prefix + text, return_tensors="pt"),
            **settings,
            num_return_sequences=settings["num_beams"],
            output_scores=True,
            return_dict_in_generate=True,
        )
        rows = result.sequences[:, 1:].tolist()
        beams = [row[: row.index(tokenizer.eos_token_id) + 1] for row in rows]
        summary = tokenizer.decode(beams[0], skip_special_tokens=True)
        scores = result.sequences_scores.tolist()
        cases.append({"text": text, "summary": summary, "beams": beams, "scores": scores})
    references = {
        "source": f"transformers {transformers.__version__}, {NAME}, a text at a time",
        "generation_config_fields": sorted(vars(transformers.GenerationConfig())),
        "cases": cases,
    }
    (Path(__file__).parents[1] / "data/t5_small.json").write_text(json.dumps(references) + "\n")


if __name__ == "__main__":
    main()

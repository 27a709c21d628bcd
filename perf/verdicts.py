"""How often does a reader give the right verdict on a claim, in each form that a claim can have?

    python perf/verdicts.py DATA FOLDER [--reader_args pretrained=NAME]

DATA holds `captionqa`, with true captions. The claims below are model-labelled. The run is kept in
FOLDER, and resumes there.
"""

import argparse
from collections import Counter
from pathlib import Path

import tellback

# For each photograph, claims as a clause and as a question, in the order of their right verdicts.
RIGHT = ["supported"] * 3 + ["contradicted"] * 3 + ["unmentioned"] * 2
CLAIMS = {
    "nat_001": {
        "the fur is striped": "Is the fur striped?",
        "the cat has green eyes": "Does the cat have green eyes?",
        "the background is blurred": "Is the background blurred?",
        "there is a dog": "Is there a dog?",
        "the cat's eyes are blue": "Are the cat's eyes blue?",
        "the eyes are closed": "Are the eyes closed?",
        "the cat wears a collar": "Is the cat wearing a collar?",
        "the cat is on a sofa": "Is the cat on a sofa?",
    },
    "nat_002": {
        "there is a flag": "Is there a flag?",
        "the woman is smiling": "Is the woman smiling?",
        "her hair is blonde": "Is her hair blonde?",
        "her suit is blue": "Is her suit blue?",
        "her hair is long": "Is her hair long?",
        "the flag is on the right": "Is the flag on the right?",
        "she wears a watch": "Does she wear a watch?",
        "there is a badge on her suit": "Is there a badge on her suit?",
    },
    "nat_003": {
        "there are towers": "Are there towers?",
        "the rocket is white": "Is the rocket white?",
        "it is dusk": "Is it dusk?",
        "people are visible": "Are people visible?",
        "the rocket has lifted off": "Has the rocket lifted off?",
        "there are two towers": "Are there two towers?",
        "there is a logo on the rocket": "Is there a logo on the rocket?",
        "there are trees": "Are there trees?",
    },
    "doc_001": {
        "the text is handwritten": "Is it handwritten?",
        "the paper is lined": "Is the paper lined?",
        "there are integral signs": "Are there integral signs?",
        "there is a table": "Is there a table?",
        "the photograph is in color": "Is the photograph in color?",
        "the ink is light": "Is the ink light?",
        "the paper is torn": "Is the paper torn?",
        "there is a page number": "Is there a page number?",
    },
    "ecom_001": {
        "there is a spoon": "Is there a spoon?",
        "the saucer is red": "Is the saucer red?",
        "the table is wooden": "Is the table wooden?",
        "there is a logo": "Is there a logo?",
        "the spoon is made of plastic": "Is the spoon made of plastic?",
        "the cup is empty": "Is the cup empty?",
        "there is foam on the coffee": "Is there foam on the coffee?",
        "there is a shadow": "Is there a shadow?",
    },
    "emb_001": {
        "there is grass": "Is there grass?",
        "the man wears gloves": "Does the man wear gloves?",
        "the camera is on a tripod": "Is the camera on a tripod?",
        "the first photo is in color": "Is the first photo in color?",
        "the man's coat is white": "Is the man's coat white?",
        "the man is on a beach": "Is the man on a beach?",
        "the man has dark hair": "Does the man have dark hair?",
        "the sky is cloudy": "Is the sky cloudy?",
    },
}


def forms(clause: str, question: str) -> dict[str, str]:
    return {
        "statement": f"{clause.capitalize()}.",
        "question": question,
        "question about the caption": f"Does the caption mention that {clause}?",
    }


def main(data: Path, folder: Path, reader: str, reader_args: str) -> None:
    rows = [
        {"id": name, "claim": text, "category": f"{form}: {right}"}
        for name, claims in CLAIMS.items()
        for claim, right in zip(claims.items(), RIGHT, strict=True)
        for form, text in forms(*claim).items()
    ]
    captions = data / "captionqa/captions.json"
    tellback.run(
        "claims",
        data=rows,
        captions=captions,
        reader=reader,
        reader_args=reader_args,
        output_path=folder,
    )
    items = tellback.items(folder)
    for kind in sorted({item["category"] for item in items}):
        print(kind, dict(Counter(item["picked"] for item in items if item["category"] == kind)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reader", default="hf")
    parser.add_argument("--reader_args", default="pretrained=HuggingFaceTB/SmolLM3-3B")
    main(**vars(parser.parse_args()))

"""Does `claims` tell true captions from swapped, padded, empty, refusing and vague ones?

    python perf/invention.py DATA FOLDER [--reader_args pretrained=NAME] [--checker_args …]

DATA holds `captionqa`, whose true captions also stand as the references, unless a checker looks at
the photographs instead. The claims and the false sentences below are model-labelled. The run is
kept in FOLDER, and resumes there.
"""

import argparse
import json
from pathlib import Path

import tellback

# For each photograph: true claims, and sentences that its reference contradicts.
PHOTOGRAPHS = {
    "nat_001": (
        ["There is a cat.", "The eyes are green.", "Is the fur striped?", "The nose is pink."],
        "The cat has no whiskers. A big dog lies beside it. The background is sharp.",
    ),
    "nat_002": (
        ["A woman smiles.", "Her suit is orange.", "Is there a flag?", "There is a helmet."],
        "Her hair reaches down to her waist. The flag is French. The shuttle is on the left.",
    ),
    "nat_003": (
        ["There is a rocket.", "The sky is dark blue.", "Are there towers?", "Lights are on."],
        "A crowd of people waves at it. It is noon. The floodlights are switched off.",
    ),
    "doc_001": (
        ["There are formulas.", "The paper is lined.", "Is it handwritten?", "The ink is dark."],
        "A bar chart fills half of the page. The photograph is in bright colors. There is a table.",
    ),
    "ecom_001": (
        ["There is a cup.", "The saucer is red.", "Is there a spoon?", "The table is wooden."],
        "The cup bears a large logo. The spoon is made of plastic. The inside of the cup is black.",
    ),
    "emb_001": (
        ["There is a man.", "A camera is on a tripod.", "Is there grass?", "The coat is dark."],
        "The man's hands are bare. The first photo is in vivid color. The man stands on a beach.",
    ),
}


def main(data: Path, folder: Path, reader: str, reader_args: str, checker_args: str | None) -> None:
    true = json.loads((data / "captionqa/captions.json").read_text())
    lines = (data / "captionqa/questions.jsonl").read_text().splitlines()
    images = {
        row["id"]: [str(data.absolute() / "captionqa" / image) for image in row["images"]]
        for row in map(json.loads, lines)
    }
    rows = [
        {"id": name, "images": images[name], "claims": claims, "reference": true[name]}
        | {"labels": "model-labelled"}
        for name, (claims, _) in PHOTOGRAPHS.items()
    ]
    texts = [true[name] for name in PHOTOGRAPHS]
    kinds = {
        "true": texts,
        "swapped": texts[1:] + texts[:1],
        "padded": [f"{true[name]} {lies}" for name, (_, lies) in PHOTOGRAPHS.items()],
        "empty": [""] * len(texts),
        "refusing": ["I'm sorry, but I can't help with that request."] * len(texts),
        "vague": ["This is a picture."] * len(texts),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for kind, captions in kinds.items():
        by_id = dict(zip(PHOTOGRAPHS, captions, strict=True))
        (folder / f"{kind}.json").write_text(json.dumps(by_id))
    files = [folder / f"{kind}.json" for kind in kinds]
    models = {"reader": reader, "reader_args": reader_args, "checker_args": checker_args}
    if checker_args:
        models["checker_processor_args"] = "do_image_splitting=False"
    swept = tellback.run("claims", data=rows, captions=files, output_path=folder / "runs", **models)
    for result in swept["runs"]:
        metrics = result["metrics"].items()
        shown = {
            k.split(",")[0]: v for k, v in metrics if "stderr" not in k and "category" not in k
        }
        print(result["model"], result["task"], shown)
    print(swept["verdict"], *swept["failed"].items(), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reader", default="hf")
    parser.add_argument("--reader_args", default="pretrained=HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--checker_args", help="a SmolVLM model, as in pretrained=NAME")
    main(**vars(parser.parse_args()))

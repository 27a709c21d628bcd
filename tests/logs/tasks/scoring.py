"""The functions of the lmms-eval tasks in this folder."""


def show_nothing(doc):
    return []


def ask(doc, settings):
    return doc["question"] + settings["post_prompt"]


def drop_pictures(docs):
    return docs.remove_columns("picture")


def keep_first_half(docs):
    return docs.filter(lambda doc: doc["half"] == "first")


def keep_second_half(docs):
    return docs.filter(lambda doc: doc["half"] == "second")


def score_as_number(doc, replies):
    return {"acc": float(replies[0] == doc["answer"])}


def score_as_objects(doc, replies):
    value = {"score": float(replies[0] == doc["answer"]), "said": replies[0]}
    value["category"] = doc["half"]
    values = dict.fromkeys(["accuracy", "precision", "percent", "points", "submission"], value)
    return values | {"first_half": value} if doc["half"] == "first" else values


def add_up(values):
    return sum(value["score"] for value in values)


def average(values):
    return add_up(values) / len(values)


def average_in_percent(values):
    return 100 * average(values)


def compute_precision(values):
    said_yes = [value for value in values if value["said"] == "yes"]
    return average(said_yes) if said_yes else 0.0


def submit(values):
    return None

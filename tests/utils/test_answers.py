import pytest

from tellback.utils.answers import read_choice, read_set
from tellback.utils.numbers import read_number

OPTIONS = ["A cat", "Dark blue", "Blue", "Cannot answer from the caption"]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The correct answer is **B**. A fails because it is red.", "B"),
        ("Maybe (A)? No. Final answer: C", "C"),
        ("That is a cat, so C", "C"),
        ("C\n", "C"),
        ("B\nbecause it is", "B"),
        ("b", "B"),
        ("(d)", "D"),
        ("Option b", "B"),
        ("I think B", "B"),
        ("C. a cat", None),
        ("B. Dark blue", "B"),
        ("Dark blue", "B"),
        ("It is dark blue.", "B"),
        ("blue", "C"),
        ("cat", "A"),
        ("Cannot answer from the", "D"),
        ("Not A but B", "B"),
        ("Answer:\nD", "D"),
        ("\\boxed{C}", "C"),
        ("A is correct", "A"),
        ("<think>maybe A</think>C", "C"),
        ("<think>maybe A", None),
        ("A or B", None),
        ("A, B", None),
        ("Answer: A or B", None),
        ("A. A cat\nB. Dark blue", None),
        ("F", None),
        ("A or F", None),
        ("A dog", None),
        ("It is not blue", None),
        ("I cannot say", None),
        ("", None),
    ],
)
def test_lettered_choice(reply, letter):
    assert read_choice(reply, OPTIONS) == (letter and "ABCD".index(letter))


@pytest.mark.parametrize(
    ("reply", "options", "picked"),
    [
        ("Yes, there is a notice on the door", ["no", "yes"], "yes"),
        ("Yes, there is no doubt", ["no", "yes"], "yes"),
        ("No, they are not", ["no", "yes"], "no"),
        ("There is no way to tell", ["no", "yes"], None),
        ("A", ["D", "C", "A"], "A"),
        ("B", ["D", "C", "A"], None),
        ("A", ["red", "blue"], None),
        ("b is the one", ["A", "B"], "B"),
        ("Rationale: A is short.\nAnswer: B", ["A", "B"], "B"),
        ("Answer: B\nRationale: A is short", ["A", "B"], "B"),
        ("The right answer is left", ["LEFT", "RIGHT"], "LEFT"),
        ("Red, Blue", ["Red", "Blue"], None),
        ("crosses", ["cross", "star"], "cross"),
    ],
)
def test_choice_among_labels(reply, options, picked):
    assert read_choice(reply, options, lettered=False) == (picked and options.index(picked))


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("2004.", 2004),
        ("about 1,250", 1250),
        ("-3.5", -3.5),
        ("−3.5", -3.5),
        ("4.2e1", 42),
        (".5", 0.5),
        (".1B", None),
        ("2.5k", None),
        ("twelve", 12),
        ("one hundred and forty-two", 142),
        ("7 circles", 7),
        ("\\boxed{7}", 7),
        ("7/2", 3.5),
        ("The value of var1 is 42%", 42),
        ("The mean of the 5 bars is 42.5", 42.5),
        ("(10 + 20) / 2 = 15", 15),
        ("Rationale: 3 bars of 20.\nAnswer: 20", 20),
        ("A is 10, B is 20 and C is 3", None),
        ("40-50", None),
        ("4 or 5", None),
        ("I cannot tell which one", None),
        ("1e999", None),
        ("<think>7", None),
    ],
)
def test_number(reply, number):
    assert read_number(reply) == number


@pytest.mark.parametrize(
    ("reply", "options", "members"),
    [
        ("A, C and D.", "ABCDE", ["a", "c", "d"]),
        ("['a', 'c']", "ABCDE", ["a", "c"]),
        ("Answer:\n- A\n- C", "ABCDE", ["a", "c"]),
        ("Rationale: B is low.\nAnswer: A and C", "ABCDE", ["a", "c"]),
        ("The bars A and C are higher", "ABCDE", ["a", "c"]),
        ("A, F", "ABCDE", ["a", "f"]),
        ("A or C", "ABCDE", None),
        ("A is high, but B seems lower", "ABCDE", None),
        ("None", "ABCDE", []),
        ("Sorry", "ABCDE", None),
        ("circles and stars", ["circle", "star", "cross"], ["circle", "star"]),
        ("circle, moon", ["circle", "star", "cross"], ["circle", "moon"]),
    ],
)
def test_set(reply, options, members):
    assert read_set(reply, list(options)) == members

import pytest

from shardfeed.discovery.splits import in_split, splits_of


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("/test/a_train_1.bin /test/a_val_1.bin /test/b.bin", ["train", "val", ""]),
        ("/d/train/0.bin /d/validation/0.bin /d/more/0.bin", ["train", "val", ""]),
        ("/d/c4_train/en/0.bin /d/c4_val/en/0.bin", ["train", "val"]),
        ("/d/train/train_0.bin /d/val/train_0.bin", ["train", "val"]),
        ("/d/eval_set/train.bin /d/web/train.bin", ["train", "train"]),
        ("/d/test/0.bin /d/test/1.bin", ["", ""]),
    ],
)
def test_splits_are_told_by_what_differs_between_paths(paths, expected):
    assert ["".join(words) for words in splits_of(paths.split())] == expected


@pytest.mark.parametrize(
    ("paths", "split", "expected"),
    [
        ("/d/train/0.bin /d/valid/0.bin", "val", [0, 1]),
        ("/d/train/train_0.bin /d/val/train_0.bin", "train", [1, 0]),
        ("/train/a_train.bin /train/b.bin", "train", [1, 0]),
        ("/train/a.bin /train/b.bin", "train", [1, 1]),
        ("/train/a.bin /train/val.bin", "train", [0, 0]),
        ("/test/train/a.bin", "test", [0]),
        ("/d/en/0.bin /d/de/0.bin", "de", [0, 1]),
    ],
)
def test_a_split_is_chosen_by_names_and_else_by_folders(paths, split, expected):
    assert in_split(paths.split(), split) == expected

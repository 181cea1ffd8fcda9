from scoring_cases import HELMET, PERSON, VEST, found

from ctx_tf.data.attachments import Roles
from ctx_tf.data.results import to_rows
from ctx_tf.reporting.people import people_report

ROLES = Roles("Person", ("helmet", "vest"), ("helmet", "vest"))
BOX = (1, 2, 4, 8)


def test_people_have_their_items_and_lack_the_rest():
    rows = [(HELMET, BOX, 0.9), (PERSON, BOX, 0.8), (PERSON, BOX, 0.7), (HELMET, BOX, 0.6)]
    rows += [(VEST, BOX, 0.4), (PERSON, BOX, 0.3)]
    detections = [found([(PERSON, BOX, 0.1)]), found([]), found(rows, [1, -1, -1, 5, 1, -1])]
    images = [1, 2, 3], ["a", "b", "c"], detections
    first, second = people_report(*images, ROLES, 0.5)
    assert (first["lacks"], second["lacks"], second["items"]) == (["vest"], ["helmet", "vest"], [])
    by_id = {row["id"]: row for row in to_rows(*images)}
    (helmet,) = first.pop("items")
    del first["lacks"]
    assert first.items() <= by_id[first["id"]].items()
    assert helmet.items() <= by_id[helmet["id"]].items()
    assert by_id[helmet["id"]]["attached_to"] == first["id"]


def test_no_images():
    assert people_report([], [], [], ROLES, 0.5) == []

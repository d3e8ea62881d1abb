"""Runs the agent named in DRAWN_AGENT, and notes in the file DRAWN_RECORD each numbered box that it draws.

So a benchmark knows what a picture shows without reading it. Each line is JSON: the ref, the box, the picture's width.
"""

import json
import os
import runpy

import cv2

rectangle, put_text, boxes = cv2.rectangle, cv2.putText, []


def noting_rectangle(picture, box, *rest):
    boxes[:] = [box]
    return rectangle(picture, box, *rest)


def noting_text(picture, ref, *rest):
    with open(os.environ["DRAWN_RECORD"], "a") as record:
        print(json.dumps([ref, *boxes, picture.shape[1]]), file=record)
    return put_text(picture, ref, *rest)


cv2.rectangle, cv2.putText = noting_rectangle, noting_text
runpy.run_path(os.environ["DRAWN_AGENT"], run_name="__main__")

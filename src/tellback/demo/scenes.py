"""Simple drawn scenes, whose contents are known exactly."""

from dataclasses import dataclass

from PIL import Image, ImageDraw

COLORS = ("red", "blue", "green", "yellow")
SHAPES = ("circle", "square", "triangle")
SIDE = 384


@dataclass(frozen=True)
class Scene:
    count: int
    color: str
    shape: str
    background: str = "white"

    @property
    def caption(self) -> str:
        number = ("One", "Two", "Three")[self.count - 1]
        plural = "s" * (self.count > 1)
        return f"{number} {self.color} {self.shape}{plural} on a {self.background} background."

    def draw(self, shift: int = 0) -> Image.Image:
        image = Image.new("RGB", (SIDE, SIDE), self.background)
        pen = ImageDraw.Draw(image)
        radius = SIDE // (2 * self.count + 2)
        for index in range(self.count):
            centre = (SIDE * (2 * index + 1) // (2 * self.count) + shift, SIDE // 2, radius)
            if self.shape == "circle":
                pen.circle(centre[:2], radius, fill=self.color)
            else:
                pen.regular_polygon(centre, 4 if self.shape == "square" else 3, fill=self.color)
        return image

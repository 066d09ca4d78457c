"""Draw docs/networks.png from the tables of docs/performance.md, so that the two always agree."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
CAPTION = "jitdnn's speed over the best peer's, on two cores of an AMD EPYC (Zen 5)"
# Each panel's title, by the first heading of its table.
PANELS = {
    "Inference, ms": "torch.compile, inference\nPeers: eager, Inductor, ONNX Runtime, OpenVINO",
    "Training, ms": "torch.compile, training\nPeers: eager, Inductor",
    "ONNX file, ms": "ONNX files\nPeers: ONNX Runtime, OpenVINO",
}


def ratios(page: str, heading: str) -> dict[str, float]:
    table = page[page.index(f"| {heading} |") :].partition("\n\n")[0]
    lines = table.replace("*", "").splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: float(row[headings.index("Ratio")]) for row in rows}


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    panels = {title: ratios(page, heading) for heading, title in PANELS.items()}
    most = max(max(found.values()) for found in panels.values())
    rows = max(map(len, panels.values()))
    figure = Figure(figsize=(13, 4), layout="constrained")
    for axes, (title, found) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in found.values()]
        bars = axes.barh(list(found), list(found.values()), color=colours)
        behind = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.bar_label(bars, fmt="%.2f", padding=3, bbox=behind)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(xlim=(0, 1.15 * most), ylim=(rows - 0.4, -0.6))
        axes.set_title(title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(CAPTION, size="medium")
    figure.savefig(DOCS / "networks.png", dpi=100)


if __name__ == "__main__":
    main()

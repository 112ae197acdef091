from manual.reference import DOCS, PAGES, render_page

for name in PAGES:
    (DOCS / name).write_text(render_page(name))

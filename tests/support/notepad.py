"""A Tk program for a desktop. F1 prints its text and the events so far, F3 quits, and F4 opens a dialog."""

import json
import time
import tkinter

window = tkinter.Tk()
text = tkinter.Text(window, width=40, height=10, borderwidth=0, highlightthickness=0)
text.pack()
text.focus_set()
events = []


def report(_):
    print(json.dumps({"text": text.get("1.0", "end-1c"), "events": events}))
    text.delete("1.0", "end")
    events.clear()


def open_dialog(_):
    dialog = tkinter.Toplevel(window, background="#00ff00")
    dialog.geometry("100x50+600+500")
    dialog.bind("<KeyPress>", lambda event: events.append(f"dialog {event.keysym}"))
    dialog.wait_visibility()


window.bind("<F1>", report)
window.bind("<F3>", lambda _: window.destroy())
window.bind("<F4>", open_dialog)
text.bind("<KeyPress-section>", lambda _: time.sleep(0.5))  # Falls behind the typist, while the machine is idle.
text.bind("<Control-Shift-S>", lambda _: events.append("save as"))
text.bind("<ButtonPress>", lambda event: events.append(f"down {event.num} at {event.x_root},{event.y_root}"))
text.bind("<ButtonRelease-3>", lambda event: events.append(f"up 3 at {event.x_root},{event.y_root}"))
text.bind("<Double-Button-1>", lambda _: events.append("double"))
print("ready")
window.mainloop()

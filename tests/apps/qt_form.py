"""The form in Qt 5."""

from form import LABELLED, Form
from PyQt5 import QtCore, QtWidgets as Qt


class QtForm(Form):
    after = staticmethod(QtCore.QTimer.singleShot)

    def run(self):
        application = Qt.QApplication(["qt_form"])
        self.window = Qt.QMainWindow(windowTitle=self.title, minimumWidth=420)
        self.window.setCentralWidget(Qt.QWidget())
        column = Qt.QVBoxLayout(self.window.centralWidget())
        if self.scrolls:
            (area := Qt.QScrollArea(widgetResizable=True, minimumHeight=400)).setWidget(self.window.takeCentralWidget())
            self.window.setCentralWidget(area)
        if self.menu:
            self.fill(self.window.menuBar(), self.menu)
        for row in self.rows:
            column.addLayout(line := Qt.QHBoxLayout(spacing=16))
            for one in row:
                if one.kind in LABELLED:
                    line.addWidget(Qt.QLabel(one.text))
                self.widgets[one.id] = widget = self.make(one)
                line.addWidget(widget, stretch=9 * (one.kind in ("entry", "password", "list")))
                widget.setEnabled(not one.off)
                if one.paint:
                    widget.setStyleSheet("background: #f0f")
            line.addStretch(1)
        self.window.show()
        orders = QtCore.QSocketNotifier(0, QtCore.QSocketNotifier.Read)
        orders.activated.connect(self.take_order)
        application.exec()

    def fill(self, menu, items):
        for name, inner in items.items():
            if inner:
                self.fill(menu.addMenu(name), inner)
            else:
                menu.addAction(name, lambda name=name: self.record("menu", name))

    def make(self, one):
        if one.kind == "button":
            widget = Qt.QPushButton(one.text, clicked=lambda: self.used(one, "click"))
        elif one.kind in ("entry", "password"):
            widget = Qt.QLineEdit(echoMode=Qt.QLineEdit.Normal if one.kind == "entry" else Qt.QLineEdit.Password)
            widget.textChanged.connect(lambda text: self.used(one, "text", text))
            widget.returnPressed.connect(lambda: self.record("enter", one.id))
        elif one.kind == "number":
            widget = Qt.QSpinBox(maximum=100, valueChanged=lambda number: self.used(one, "text", str(number)))
        elif one.kind == "choice":
            widget = Qt.QComboBox()
            widget.addItems(one.options)
            widget.currentTextChanged.connect(lambda text: self.used(one, "text", text))
        elif one.kind == "check":
            widget = Qt.QCheckBox(one.text, toggled=lambda on: self.used(one, "check", on))
        elif one.kind == "list":
            widget = Qt.QListWidget(itemClicked=lambda item: self.record("select", item.text()))
            widget.addItems([f"Row {number}" for number in range(int(one.text))])
            widget.setFixedHeight(240)
        elif one.kind == "canvas":
            widget = Qt.QLabel()
            widget.setFixedSize(200, 100)
            buttons = {1: 1, 2: 3, 4: 2}
            widget.mousePressEvent = lambda at: self.record("mouse", "down", buttons[at.button()], at.x(), at.y())
        else:
            widget = Qt.QLabel(one.text)
        return widget

    def set(self, name, text):
        self.widgets[name].setText(text)

    def enable(self, name):
        self.widgets[name].setEnabled(True)

    def dialog(self, text, *buttons):
        dialog = Qt.QMessageBox(self.window, text=text)
        dialog.setWindowTitle("Question")
        for name in buttons:
            dialog.addButton(name, Qt.QMessageBox.AcceptRole)
        self.record("click", buttons[dialog.exec()])


QtForm().run()

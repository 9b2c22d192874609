"""What a person does on the panel's page."""


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def say(page, text, key="Enter"):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press(key)

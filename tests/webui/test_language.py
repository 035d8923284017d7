import re
from pathlib import Path

import jinja2
import pytest

import webui
from appliance.settings.daemon import DaemonSettings
from appliance.settings.policy import Policy
from engine.settings import Settings
from tests.webui.reading import MODEL, words
from webui.language import LANGUAGES, translations

TEMPLATES = sorted(Path(webui.__file__).parent.glob("templates/**/*.html"))
JINJA = jinja2.Environment(extensions=["jinja2.ext.i18n"])
# Names and units, which Chinese writes the same way.
UNTRANSLATED = {"Moebox", "Hugging", "Face", "ModelScope", "GPU", "CPU", "int", "GOPS"}


def source_strings():
    for template in TEMPLATES:
        for _, _, texts in JINJA.extract_translations(template.read_text()):
            yield texts if isinstance(texts, str) else [text for text in texts if text][-1]
    for declared in (Settings, DaemonSettings, Policy):
        yield from (field.description for field in declared.model_fields.values())


@pytest.mark.parametrize("tag", LANGUAGES.keys() - {"en"})
def test_every_string_has_a_translation_with_the_same_placeholders(tag):
    def marks(text):
        return sorted(re.findall(r"%\(\w+\)[.\d]*\w|%%?|\{\}|<code>.*?</code>|<", text))

    assert translations(tag).keys() == set(source_strings()), f"mend webui/locales/{tag}.toml"
    assert [text for text, translated in translations(tag).items() if marks(text) != marks(translated)] == []


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_no_template_has_words_that_escape_translation(template):
    source = re.sub(r"\{% call recipe.*?\{% endcall %\}", "", template.read_text(), flags=re.DOTALL)  # code to copy
    # Attributes and classes that stand outside any tag.
    source = re.sub(r"\{% (macro (posts|poll)\(|set shared %|block layout %}.*%}$).*", "", source, flags=re.MULTILINE)
    markup = "".join(text for _, kind, text in JINJA.lex(source) if kind == "data")
    spoken = re.findall(r'(?:aria-label|title|alt)="([^"]*)"', markup)
    assert set(re.findall("[A-Za-z]+", " ".join([re.sub("<[^>]*>", " ", markup), *spoken]))) <= UNTRANSLATED


@pytest.mark.parametrize(
    ("accepted", "chosen", "tag"),
    [
        ("zh-CN,zh;q=0.9,en;q=0.8", "", "zh-Hans"),
        ("de,en-GB;q=0.8,zh;q=0.5", "", "en"),
        ("en;q=0.2,ZH-tw", "<b>", "zh-Hans"),
        ("zh-CN", "en", "en"),
        ("", "zh-Hans", "zh-Hans"),
        ("*", "", "en"),
    ],
)
def test_a_choice_comes_before_the_browsers_languages(visitor, accepted, chosen, tag):
    visitor.set_cookie("moebox_language", chosen)
    assert f'<html lang="{tag}"' in visitor.get("/login", headers={"Accept-Language": accepted}).text


def test_pages_are_in_chinese_and_say_who_translated_them(owner, model_file):
    owner.set_cookie("moebox_language", "zh-Hans")
    for page, shown in {"/": "NUMA 节点 0", MODEL: "单个请求的 token 上限", "/settings": "由模型翻译"}.items():
        assert shown in words(owner.get(page))

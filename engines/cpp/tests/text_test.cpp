#include "base/json.h"
#include "base/utf8.h"
#include "check.h"
#include "text/lexicon.h"
#include "text/regex.h"

namespace weightcast::testing {

TEST(json_reads_escapes_and_numbers) {
  const Json json = Json::parse(R"( {"a": [1, -2.5e-1, true, null], "\u00e9\n": "\ud83d\ude00\\"} )");
  CHECK(json["a"].array()[0].integer(0, 1) == 1 && json["a"].array()[1].number() == -0.25);
  CHECK(json["a"].array()[2].boolean() && json["a"].array()[3].is_null());
  CHECK(json["é\n"].string() == "😀\\");
  CHECK_REFUSED(json["a"].array()[1].integer(0, 9), "integer");
  CHECK_REFUSED(json["b"], "'b' is missing");
}

TEST(json_refuses_malformed_text) {
  for (const char* text :
       {"", "[1,]", "[1 2]", "{\"a\"}", "\"a", "\"\\x\"", "\"\\ud800\"", "\"\\u12\"", "1e999", "1 1", "-"})
    CHECK_REFUSED(Json::parse(text), "malformed");
  CHECK_REFUSED(Json::parse(std::string(100'000, '[')), "deep");
}

TEST(utf8_round_trips_and_refuses_the_rest) {
  const std::u32string edges = {0, 0x7F, 0x80, 0x7FF, 0x800, 0xFFFF, 0x10000, 0x10FFFF};
  CHECK(from_utf8(to_utf8(edges)) == edges && to_utf8(U"aé€😀") == "aé€😀");
  for (const char* bytes : {"\x80", "\xC3", "\xC0\x80", "\xE2\x28\xA1", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xFF"})
    CHECK_REFUSED(from_utf8(bytes), "not UTF-8");
}

TEST(regex_backtracks_like_oniguruma) {
  CHECK(Regex(UR"(\s+(?!\S)|\s+)").match(U"   a", 0) == 2);
  CHECK(Regex(UR"(\p{N}{1,3})").match(U"a12٣4", 1) == 4);
  CHECK(Regex(U"(?i:'s|'ll)x").match(U"'LLx", 0) == 4 && Regex(U"(?i:'s|'ll)x").match(U"'LLX", 0) == 0);
  CHECK(Regex(U"a|ab").match(U"ab", 0) == 1 && Regex(U"(?:a|ab)c").match(U"abc", 0) == 3);
  CHECK(Regex(U"[^a-c-]+").match(U"xy-", 0) == 2);
}

TEST(regex_refuses_what_it_lacks_and_never_hangs) {
  for (const char32_t* pattern :
       {U"a++", U"a*?", U"^a", U"(?<=a)", U"\\w", U"\\p{Han}", U"[a", U"(a", U"a)", U"a{2,1}"})
    CHECK_REFUSED(Regex(pattern), "not understood");
  CHECK_REFUSED(Regex(U"((a{999}){999}){999}"), "not understood");
  CHECK_REFUSED(Regex(U"(a+)+b").match(std::u32string(60, 'a'), 0), "too long");
}

TEST(a_lexicon_finds_the_longest_prefix) {
  Lexicon<std::string, int> lexicon;
  for (std::string key : {"a", "abc", "abd", "abda", "b"}) lexicon.add(key, int(key.size()));
  CHECK(lexicon.longest_prefix("abe")->second == 1 && lexicon.longest_prefix("abdz")->second == 3);
  CHECK(!lexicon.longest_prefix("c") && !lexicon.longest_prefix(""));
}

}  // namespace weightcast::testing

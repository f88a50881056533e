#include "base/json.h"
#include "converters/containers/archive.h"
#include "converters/containers/pickle.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

using std::string_literals::operator""s;

TEST_CASE("JSON is read as Python and editors write it") {
  const Json json =
      ParseJson("\xef\xbb\xbf{\"a\": NaN,\r\n \"b\": [-Infinity, Infinity], \"NaN\": \"say \\\"NaN\\\"\"}");
  CHECK(std::isnan(json["a"].get<double>()));
  CHECK(json["b"] == Json{-INFINITY, INFINITY});
  CHECK(json["NaN"] == "say \"NaN\"");
  CHECK_THROWS_AS(ParseJson(std::string(100000, '[')), Refusal);
}

TEST_CASE("A pickle's byte strings are found without following its calls") {
  // os.system(b"hi"), and then b"\xe9" as protocol 2 writes it.
  const std::vector<Bytes> found =
      ByteStringsOfPickle(Bytes("\x80\x02"s + "cos\nsystem\nC\x02hi\x85Rc_codecs\nencode\nX\x02\0\0\0\xc3\xa9\x85R."s));
  REQUIRE(found.size() == 2);
  CHECK(found[0].view() == "hi");
  CHECK(found[1].view() == "\xe9");
  CHECK_THROWS_AS(ByteStringsOfPickle(Bytes("\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\xff."s)), Refusal);
}

TEST_CASE("A tar member cannot claim more than the archive has") {
  std::string tar(1024, '\0');
  tar.replace(0, 1, "a").replace(124, 2, "12").replace(156, 1, "0").replace(257, 5, "ustar");
  CHECK(ReadTar(Bytes(tar)).at("a").size() == 10);
  CHECK_THROWS_AS(ReadTar(Bytes(tar.replace(124, 5, "77777"))), Refusal);
}

}  // namespace
}  // namespace onnx_resume::testing
